"""Offers tools to a model, forces a valid call of one, and finds the calls in its answer."""
