"""The progress bar of a call that runs many texts."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

# Unless it is asked for, the bar appears only on a terminal, and only once the work has taken this long.
QUIET_SECONDS = 2


@contextlib.contextmanager
def progress_bar(total: int | None, is_shown: bool | None) -> Iterator[Callable[[int], None]]:
    """Give a function that counts finished texts on standard error. With `is_shown` None, only long work shows."""
    due = time.monotonic() + (0 if is_shown else QUIET_SECONDS)
    done = 0
    bar = None

    def advance(count: int) -> None:
        nonlocal bar, done
        done += count
        if bar is None and time.monotonic() >= due and (is_shown or (is_shown is None and _is_watched())):
            bar = _start_bar(total, is_transient=not is_shown)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()


def _is_watched() -> bool:
    """Tell whether standard error is a terminal, or this is a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _start_bar(total: int | None, is_transient: bool) -> Any:
    from rich import console, progress

    columns = ("Texts", progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(
        *columns,
        console=console.Console(stderr=True),
        transient=is_transient,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    bar.add_task("", total=total)
    bar.start()
    return bar
