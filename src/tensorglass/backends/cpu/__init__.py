"""The CPU backend, which generates SIMD code for x86-64 and Arm through LLVM."""
