"""The specializations of an ONNX model that is loaded from an engine file.

The file's own specialization needs neither the compiler nor the `onnx` package. They are imported for the first call
that it can't serve.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorglass.engine.instance import Instance, Specializations, Watch
from tensorglass.errors import InputError, UnsupportedOperator, UnsupportedSystem
from tensorglass.options import Options
from tensorglass.program.container import Section
from tensorglass.program.engine_file import EngineFile
from tensorglass.program.onnx_source import copy_onnx_sections, read_onnx_source
from tensorglass.runtime.checks import LateGuardFailed
from tensorglass.runtime.lending import CallerMemory
from tensorglass.runtime.tensors import TensorAdapter
from tensorglass.system.locks import Lock


class StoredSpecializations:
    """A file's instance, if it has one, and those that are compiled later from the file's ONNX graph."""

    def __init__(self, file: EngineFile, stored: Instance | None, options: Options) -> None:
        self.model = file.header.model
        self._file = file
        self._options = options
        self._stored = stored
        self._opened: Specializations | None = None
        self._lock = Lock()

    @property
    def is_compiled(self) -> bool:
        return self._stored is not None or (self._opened is not None and self._opened.is_compiled)

    @property
    def current(self) -> Instance:
        return (self._opened or self._stored or self._open()).current

    def run(
        self,
        tensors: TensorAdapter,
        arguments: Sequence[Any],
        threads: int,
        lent: CallerMemory | None = None,
        watch: Watch | None = None,
    ) -> list[Any]:
        if self._opened or not self._stored:
            return self._open().run(tensors, arguments, threads, lent, watch)
        try:
            return self._stored.run(tensors, arguments, threads, lent, watch)
        except LateGuardFailed as failure:
            if not failure.is_unforeseen:
                raise
            return self._open(str(failure)).run(tensors, arguments, threads, lent, watch)
        except InputError:  # If the arguments really are wrong, that is raised again below.
            pass
        self.for_arguments(tensors, arguments)  # This opens the others, unless the stored one was the right one.
        return (self._opened or self._stored).run(tensors, arguments, threads, lent, watch)

    def for_arguments(self, tensors: TensorAdapter, arguments: Sequence[Any]) -> Instance:
        if self._opened or not self._stored:
            return self._open().for_arguments(tensors, arguments)
        signature = self._stored.runner.signature
        for argument, x in zip(signature.arguments, arguments, strict=True):
            if argument.dtype:
                tensors.validate(x, argument.name, argument.dtype, written=False)
        reason = signature.why_unfit([tuple(x.shape) for x in arguments], arguments)
        return self._open(reason).for_arguments(tensors, arguments) if reason else self._stored

    def for_shapes(self, shapes: Sequence[Sequence[int]]) -> Instance:
        if self._opened or not self._stored:
            return self._open().for_shapes(shapes)
        reason = self._stored.runner.signature.why_unfit(shapes)
        return self._open(reason).for_shapes(shapes) if reason else self._stored

    def sections_beside(self, instance: Instance | None) -> dict[str, Section]:
        return self._opened.sections_beside(instance) if self._opened else copy_onnx_sections(self._file)

    def skeleton(self) -> bytes:
        return read_onnx_source(self._file).skeleton

    def release(self) -> None:
        if held := self._opened or self._stored:
            held.release()

    def __str__(self) -> str:
        return str(self._opened or self._stored or "compiled on its first call")

    def _open(self, reason: str | None = None) -> Specializations:
        """Give all the specializations. `reason` says why the stored one does not do, for if no other can be made."""
        if self._opened:
            return self._opened
        with self._lock.held:
            try:
                self._opened = self._opened or self._read()
            except ModuleNotFoundError as error:
                lacking = f"needs the package {error.name}, which is not installed"
                if reason:
                    raise InputError(f"{reason} Compiling the model for other inputs {lacking}.") from None
                raise UnsupportedSystem(f"'{self.model}' was saved before it was compiled, which {lacking}.") from None
            return self._opened

    def _read(self) -> Specializations:
        from tensorglass.compiler.driver import start_job
        from tensorglass.compiler.job import Job
        from tensorglass.compiler.specializations import OnnxSpecializations
        from tensorglass.frontends.onnx.model import read_skeleton

        file = self._file
        stored = self._stored
        source = read_onnx_source(file)
        if stored:
            file.container.section("weights")  # This tests their checksum, since they are about to be read.
        with file.reading("ONNX graph", passing=(UnsupportedOperator,)):
            options = replace(self._options, **source.settings)
            if self._options.seed is not None:
                options = replace(options, seed=self._options.seed)
            names = {*source.weights, *(stored.weights if stored else ())}
            model = replace(read_skeleton(self.model, source.skeleton, names), weights=dict(source.weights))
        # The same backend packs weights in the same way, so that they can be shared.
        job = Job(options, stored.backend) if stored else start_job(options)
        return OnnxSpecializations(model, job, first=stored)
