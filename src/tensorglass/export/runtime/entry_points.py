"""Lists the functions of the C interface, and compiles them to one object file."""

from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Helper, Module
from tensorglass.export.runtime import calls, messages, models, outputs
from tensorglass.export.runtime.functions import GeneratedFunction
from tensorglass.export.runtime.records import VariantField

_input_count, _input = models.accessors(VariantField.INPUTS)
_output_count, _output = models.accessors(VariantField.OUTPUTS)
_step_count, _step = models.accessors(VariantField.STEPS)

# By the name that each has after the export's prefix. The header documents them.
ENTRY_POINTS: dict[str, GeneratedFunction] = {
    "version": models.version,
    "open": models.open_model,
    "close": models.close_model,
    "last_error": messages.last_error,
    "target": models.target_of,
    "threads": models.threads_of,
    "input_count": _input_count,
    "input": _input,
    "output_count": _output_count,
    "output": _output,
    "step_count": _step_count,
    "step": _step,
    "plan": calls.plan_call,
    "run": calls.make_call,
    "free": outputs.free_output,
}


@dataclass(frozen=True)
class CInterface(Helper):
    """The object file with the entry points, and all that they call but the launcher and the kernels."""

    @property
    def symbol(self) -> str:
        return "tensorglass_c_interface"

    def define(self, module: Module) -> None:
        for function in ENTRY_POINTS.values():
            function.define(module)
