"""Tools that inspect a running engine: recordings, dumps, comparison, the check for NaN, and the report page."""
