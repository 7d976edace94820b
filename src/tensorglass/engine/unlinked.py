"""Opens an engine file's stored program to be looked at. Its code is never linked, so it may be for any machine."""

import functools
from typing import Any, NoReturn

import numpy as np

from tensorglass.backends.selection import select_backend
from tensorglass.engine.core import EngineCore
from tensorglass.engine.instance import Instance
from tensorglass.errors import OptionError
from tensorglass.ir.sizes import Symbol
from tensorglass.options import Options
from tensorglass.program.engine_file import EngineFile
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.runner import Runner


class UnlinkedRunner(Runner[Layout]):
    """A runner that can lay its program out, and can't launch it."""

    def layout(self, sizes: dict[Symbol, int], threads: int) -> Layout:
        return Layout(self.program, sizes, threads)

    def launch(self, *_: Any, **__: Any) -> NoReturn:
        raise OptionError(f"'{self.model}' was opened only to be looked at. Use tg.load to run it.")


def open_unlinked(file: EngineFile) -> EngineCore:
    """Make an engine of the file's own program, with the backend of the machine that it was built for."""
    header = file.header
    interface = file.interface
    precision: Any = header.precision
    with file.reading("header"):
        options = Options(target=header.target, precision=precision)
    backend = select_backend(options).for_saving()
    runner = UnlinkedRunner(header.model, file.program(), interface.signature, host=None, memory_limit=None)
    weights = np.frombuffer(file.container.section("weights", verify=False), np.uint8)
    state = np.frombuffer(file.container.section("state"), np.uint8)
    traced = functools.cache(lambda: file.graph()[0])
    with file.reading("code"):
        instance = Instance(traced, runner, backend, options, weights, state)
    return EngineCore(instance, interface.parameters, interface.result, options)
