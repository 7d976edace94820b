"""Tells whoever shows progress that a kernel has been generated, or how far a long stage of compiling has come."""

import contextlib
from collections.abc import Callable, Iterator

# Gets the name of a stage, how much of its work is done, and how much there is in all.
StageListener = Callable[[str, int, int], None]

_listeners: list[Callable[[], None]] = []
_stage_listeners: list[StageListener] = []


@contextlib.contextmanager
def on_each_kernel(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` for each kernel that is generated, and not found in the cache, during a `with` block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def kernel_generated() -> None:
    for listener in list(_listeners):
        listener()


@contextlib.contextmanager
def on_each_report(listener: StageListener) -> Iterator[None]:
    """Pass each `report` on to `listener` during a `with` block, unless an earlier listener takes them."""
    _stage_listeners.append(listener)
    try:
        yield
    finally:
        _stage_listeners.remove(listener)


def report(stage: str, done: int, total: int) -> None:
    """Say how far a stage has come. Only the first listener is told, since a terminal has room for one live display."""
    for listener in _stage_listeners[:1]:
        listener(stage, done, total)


@contextlib.contextmanager
def progress_bars() -> Iterator[None]:
    """Show each stage that is reported in a `with` block as a bar on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    bars = Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bars.add_task("")

    def show(stage: str, done: int, total: int) -> None:
        bars.update(task, description=stage, completed=done, total=total)
        if not bars.live.is_started:
            bars.start()
            stack.callback(bars.stop)

    with contextlib.ExitStack() as stack:
        if console.is_terminal:
            stack.enter_context(on_each_report(show))
        yield
