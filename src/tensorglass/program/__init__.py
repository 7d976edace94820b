"""What compiling produces: steps, buffers, code and the map back to the source."""
