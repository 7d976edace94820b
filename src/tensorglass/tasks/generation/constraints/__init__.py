"""Holds an answer to a JSON schema, a regular expression or a grammar, through llguidance."""
