"""The private records of an export. Each is an array of 64-bit words, and text ends in a zero byte.

An *array* is its length and then its words, and a *list* is an array of the addresses of records. A field that ends in
`_WORD` or `_WORDS` holds positions in the step table, where the tape leaves a call's sizes.
"""

from enum import IntEnum

from tensorglass.export.interface import TENSOR_WORDS, StepInfoField

# The symbols of the export's own record, and of the thread pool's.
EXPORT = "tensorglass_export"
SHARED_POOL = "tensorglass_pool"


class ExportField(IntEnum):
    """The words of the one record from which all of an export's constant data is reached."""

    VARIANTS = 0  # A list, with the fastest first.
    TARGETS = 1  # Their names, as one text.
    STAMP = 2  # The address of the bytes with which the weights' file starts and ends.
    FILE_BYTES = 3
    CHECKSUM = 4


class VariantField(IntEnum):
    """The words of a variant, which is the model as it is compiled for one target."""

    TARGET = 0
    ISA = 1  # Its position in `ISAS`.
    FEATURES = 2  # An array of the bits that it needs in each `FeatureWord`.
    INPUTS = 3  # A list of operands. So is the next.
    OUTPUTS = 4
    STEPS = 5  # A list.
    SHAPE_TAPE = 6  # An array of instructions.
    SHAPE_REGISTERS = 7  # An array of that tape's first values.
    SHAPE_CHECKS = 8  # A list.
    SYMBOLS = 9  # A list.
    TAPE = 10  # An array of the instructions that fill in the step table.
    TABLE = 11  # An array with the blank step table.
    FIRST_SECTION_END = 12
    THREADS_WORD = 13
    ARENA_WORD = 14
    CALL_WORDS = 15  # The length of a call's record.
    HAS_LATE_SIZES = 16
    STATE_OFFSET = 17  # Of the initial state, in the weights' file.
    STATE_BYTES = 18
    IS_RANDOM = 19  # Whether the state is a random generator's.


class OperandField(IntEnum):
    """The words of an input or an output, after the `tensorglass_tensor` that describes it."""

    LABEL = TENSOR_WORDS  # Such as "input 'x'".
    SLOT = LABEL + 1
    ITEM_BYTES = LABEL + 2
    BYTES_WORD = LABEL + 3
    # For an input:
    FIRST_REGISTER = LABEL + 4  # Of the shape tape, which takes its rank there, and then its extents.
    IS_WRITTEN = LABEL + 5
    PINNED = LABEL + 6  # Zero, or the address of the elements that it must have.
    PINNED_TEXT = LABEL + 7
    # For an output:
    EXTENT_WORDS = LABEL + 8  # An array.
    STRIDE_WORDS = LABEL + 9  # Zero if kernels write it row-major, and otherwise an array.
    OFFSET_WORD = LABEL + 10
    LATE_AXES = LABEL + 11  # A bit for each axis whose extent is a late size. If any is set, it lies in the arena.


class ShapeCheckField(IntEnum):
    """The words of one of the shape tape's checks."""

    REGISTER = 0
    MESSAGE = 1


class SymbolField(IntEnum):
    """The words that take a symbolic size from the shape tape to the step table."""

    REGISTER = 0
    WORD = 1


class StepFaultField(IntEnum):
    """The words of a step, after the `tensorglass_step` that describes it. They explain its faults."""

    CHECKS = len(StepInfoField)  # A list, for a kernel.
    MESSAGE = CHECKS + 1  # For a failed guard, or a late size that is too low.
    SIZE_WORD = CHECKS + 2
    LOWEST_SIZE = CHECKS + 3
    SOURCE = CHECKS + 4  # As text, for a step that may need more memory.


class KernelCheckField(IntEnum):
    """The words of a kernel's check. Its messages have blanks for words of the call's record."""

    FAULT = 0
    OUT_OF_RANGE = 1
    BY_ZERO = 2


# Room for a `pthread_mutex_t` on every supported system. Linux takes one that is all zeros for unlocked.
MUTEX_WORDS = 16


class MappingField(IntEnum):
    """The words of a block of memory from `mmap`. They are all zero while there is none."""

    START = 0
    BYTES = 1
    MAPPED_START = 2  # The mapping is larger than the block if that is aligned to a huge page.
    MAPPED_BYTES = 3


class ModelField(IntEnum):
    """The words of an open model."""

    VARIANT = 0
    THREADS = 1
    MEMORY_LIMIT = 2  # Zero for none.
    IDLE_FRAMES = 3  # The first of a linked list.
    USES_POOL = 4
    WEIGHTS = 5  # A mapping. So is the next.
    STATE = WEIGHTS + len(MappingField)
    FRAMES_MUTEX = STATE + len(MappingField)
    STATE_MUTEX = FRAMES_MUTEX + MUTEX_WORDS
    WORDS = STATE_MUTEX + MUTEX_WORDS


class FrameField(IntEnum):
    """The words of a frame, which is what one call has to itself. The parts from `CALL` on lie after it."""

    NEXT = 0
    MODEL = 1
    HAS_TABLE = 2  # Whether the step table is filled in, for the symbols that it holds.
    IS_ARENA_LENT = 3
    CALL = 4
    TABLE = 5
    SHAPE_REGISTERS = 6
    MAPPINGS = 7  # One for each word of the call's record, in case that is the slot of a block of its own.
    REGIONS = 8  # One for each input and output, and one for the arena.
    ALLOCATED = 9  # For each output, whether this call has allocated it.


class RegionField(IntEnum):
    """The words of a range of the caller's memory that a call uses."""

    START = 0
    BYTES = 1
    IS_WRITTEN = 2
    LABEL = 3


class SharedPoolField(IntEnum):
    """The words of the thread pool's owner. The exports that are linked into one program or library share it."""

    MODELS = 0  # How many are open.
    SIZE = 1  # How many threads there are, counting a caller.
    KNOWS_OF_FORKS = 2
    RECORD = 3  # A mapping, with the pool's record and then each worker's `pthread_t`.
    MUTEX = RECORD + len(MappingField)
    WORDS = MUTEX + MUTEX_WORDS
