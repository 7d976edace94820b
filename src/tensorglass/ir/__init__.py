"""The intermediate representation (IR): a flat graph of immutable, typed nodes whose shapes may be symbolic.

Read `graph.py` first, then `operators.py` and `pointwise.py` for what a node can compute, and `builder.py` for how
graphs are built and rewritten. `sizes.py` and `indexing.py` hold the integer algebra behind shapes and views.
"""
