"""Running a program on a GPU, through a driver that is handed in."""
