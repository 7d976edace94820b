"""Embedding and reranking: from texts to one row of numbers each."""
