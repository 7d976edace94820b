"""The backend for NVIDIA GPUs. It generates Triton kernels, calls cuBLAS and cuDNN, and replays CUDA graphs."""
