"""Planning where buffers lie."""
