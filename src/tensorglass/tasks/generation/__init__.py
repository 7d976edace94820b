"""Text generation: a paged KV cache, continuous batching, sampling, and tensor and pipeline parallelism."""
