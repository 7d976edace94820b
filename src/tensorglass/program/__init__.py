"""What compiling produces, and the engine file that stores it."""
