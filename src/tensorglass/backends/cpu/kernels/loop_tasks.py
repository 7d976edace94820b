"""Cuts the rows and the columns of loop kernels and scans into tasks. No such cut falls within a reduction."""

from tensorglass.backends.cpu.kernels.grain import Split, split
from tensorglass.backends.cpu.kernels.transposes import SQUARE
from tensorglass.ir.sizes import Size, maximum, typical

# The fewest elements that are worth a task: a few tenths of a microsecond, against the tenth that claiming it takes.
MIN_TASK_ELEMENTS = 2048
# The most elements in a task that can be cut further, so that the last task keeps no thread waiting for long.
MAX_TASK_ELEMENTS = 1 << 15
# A row is cut at multiples of this, which are whole cache lines of float32 and whole vectors on any ISA.
COLUMN_MULTIPLE = 32
# The widest strip of columns whose accumulators stay in L1 beside the rows that stream through it.
MAX_SWEPT_COLUMNS = 2048
# In a narrower strip, each row's few cache lines would cost a TLB miss.
MIN_SWEPT_STRIP = 512
# The rows and the columns of a transposed tile, which stays in L2. Both operands are read in runs of 8 lines or more.
TILE_ROWS = 256
TILE_COLUMNS = 128


def split_rows(rows: Size, elements_per_row: Size, other_tasks: Size = 1) -> Split:
    """Cut `rows` into blocks, given how many elements a task visits for each."""
    per_row = maximum(elements_per_row, 1)
    return split(
        rows, largest=MAX_TASK_ELEMENTS // per_row, smallest=MIN_TASK_ELEMENTS // per_row, other_tasks=other_tasks
    )


def split_columns(columns: Size, elements_per_column: Size, other_tasks: Size, is_swept: bool = False) -> Split:
    """Cut a row's `columns` into segments. If it `is_swept`, a segment is read once for each step of a reduction."""
    per_column = max(typical(elements_per_column), 1)
    return split(
        columns,
        largest=MAX_SWEPT_COLUMNS if is_swept else MAX_TASK_ELEMENTS // per_column,
        smallest=MIN_SWEPT_STRIP if is_swept else MIN_TASK_ELEMENTS // per_column,
        multiple=COLUMN_MULTIPLE,
        other_tasks=other_tasks,
    )


def split_tile_columns(columns: Size, rows: Size) -> Split:
    """Cut the columns of a transposed matrix of `rows` rows into tiles, which are wider if there are few rows."""
    width = TILE_COLUMNS * TILE_ROWS // min(max(typical(rows), SQUARE), TILE_ROWS)
    return split(columns, largest=width, smallest=width, multiple=SQUARE)


def split_tile_rows(rows: Size, width: Size, other_tasks: Size) -> Split:
    """Cut the rows of a transposed matrix into tiles that are `width` columns wide."""
    per_row = maximum(width, 1)
    largest = TILE_ROWS * TILE_COLUMNS // per_row
    return split(rows, largest=largest, smallest=MIN_TASK_ELEMENTS // per_row, multiple=SQUARE, other_tasks=other_tasks)
