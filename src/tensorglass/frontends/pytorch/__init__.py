"""The PyTorch frontend, which traces a model and translates it to our IR. No other folder knows ATen's operators."""
