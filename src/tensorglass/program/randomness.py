"""The state through which a program that draws random numbers gets its seed, and the number of the call."""

import enum

# The name of that state, which is a vector of int64. It goes into engine files, so it never changes.
GENERATOR_STATE = "random generator"


class GeneratorField(enum.IntEnum):
    """The position of each field in the generator's state."""

    SEED = 0
    CALLS = 1
    # Nonzero if the user chose the seed. Otherwise each call takes one from the operating system.
    IS_SEEDED = 2
