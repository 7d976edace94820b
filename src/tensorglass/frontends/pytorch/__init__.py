"""From PyTorch to a graph. No other folder knows ATen's operator names."""
