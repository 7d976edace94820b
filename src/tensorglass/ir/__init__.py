"""The graph, its operators and symbolic sizes."""
