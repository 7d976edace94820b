"""The compiler's passes, each a function that turns a graph into a new one. `compiler/pipeline.py` has their order."""
