"""The driver, the list of passes, and the cache, tuning and calibration around them."""
