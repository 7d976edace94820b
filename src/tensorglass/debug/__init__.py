"""Looking inside a running engine: recordings, dumps, comparison, the check for NaN, and the report page."""
