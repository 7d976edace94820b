"""Vector code for x86-64 and Arm, through LLVM."""
