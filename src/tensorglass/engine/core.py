"""The parts of an engine, which the debugger, the tasks and the command line work on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tensorglass.engine.instance import Instance, Specializations
from tensorglass.engine.report import Report, report_on
from tensorglass.options import Options
from tensorglass.program.pytrees import Parameters, PyTree
from tensorglass.runtime.layout import Layout

# Runs a call in PyTorch, given its flat arguments, the reason and the thread count.
Rerun = Callable[[Sequence[Any], Exception, int], list[Any]]


class TensorInfo(NamedTuple):
    """One of an engine's inputs or outputs. None stands for a dimension that varies, or for what is not known yet."""

    name: str
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None


@dataclass
class EngineCore:
    """What lies behind `tg.Engine`: compiled code, and the pytrees that turn a call into flat lists and back."""

    specializations: Specializations
    parameters: Parameters
    result: PyTree
    options: Options
    # For the calls that native code can't serve. Only an engine that was compiled from PyTorch has one.
    rerun: Rerun | None = None
    # An ONNX model's own account of its inputs, which holds for all of its specializations.
    declared_inputs: tuple[TensorInfo, ...] | None = None
    threads: int = field(init=False)

    def __post_init__(self) -> None:
        self.threads = self.options.thread_count()

    @property
    def restarts_calls(self) -> bool:
        """Whether a call whose data breaks a shape guard starts again on another specialization."""
        return not isinstance(self.specializations, Instance)

    def output_names(self) -> list[str]:
        return self.result.paths("output")

    def layout(self, shapes: Sequence[Sequence[int]] = ()) -> Layout:
        """Lay the program out for each input tensor's shape, or with none given for the example's."""
        if shapes:
            runner = self.specializations.for_shapes(shapes).runner
            sizes = runner.signature.sizes_for(shapes)
        else:
            runner = self.specializations.current.runner
            sizes = runner.signature.example_sizes()
        layout: Layout = runner.layout(sizes, self.threads)
        return layout

    def report(self) -> Report:
        instance = self.specializations.current
        report = report_on(self.layout(), instance.backend, instance.weight_bytes)
        report = replace(report, graph_bytes=instance.runner.graph_bytes())
        if self.options.precision == "float32":
            return report
        from tensorglass.passes.precision import layers_by_precision  # A float32 engine's report needs no pass.

        _, kept = layers_by_precision(instance.traced())
        return replace(report, precision=self.options.precision, float32_layers=tuple(kept))
