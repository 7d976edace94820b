"""Process replay: compares what two commits generate for the same models. Run it as `python -m tools.replay`."""
