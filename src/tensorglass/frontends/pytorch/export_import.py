"""Imports `torch.export`'s tracer without AOTAutograd, which only functionalization needs.

AOTAutograd brings in its partitioner, NetworkX and Inductor's code cache, and takes a third of a second to import.
"""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

_TRACER = "torch.export._trace"
_AOT_AUTOGRAD = "torch._functorch.aot_autograd"
# The tracer imports these from AOTAutograd, and calls them only for a strict or a functional export.
_CALLED_LATER = ("aot_export_joint_with_descriptors", "aot_export_module")
# It also imports a helper that AOTAutograd only passes on from this module.
_HELPERS = "torch._functorch._aot_autograd.frontend_utils"


def import_tracer() -> Any:
    """Import and return the module in which `torch.export` traces."""
    importlib.import_module("torch._dynamo")  # First, so that none of its own imports meets the stand-in.
    stand_in = _StandIn(_AOT_AUTOGRAD)
    sys.modules.setdefault(_AOT_AUTOGRAD, stand_in)
    try:
        return importlib.import_module(_TRACER)
    finally:
        stand_in.withdraw()


class _StandIn(types.ModuleType):
    """Takes AOTAutograd's place among the loaded modules, and imports it when any other name is asked for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Such as `__path__` and `__file__`, for which Python probes any module.
            raise AttributeError(name)
        if name in _CALLED_LATER:
            return self._forwarding(name)
        if name == "_detect_attribute_assignment" and hasattr(helpers := importlib.import_module(_HELPERS), name):
            return getattr(helpers, name)
        return self._real(name)

    def withdraw(self) -> None:
        if sys.modules.get(_AOT_AUTOGRAD) is self:
            del sys.modules[_AOT_AUTOGRAD]

    def _forwarding(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._real(name)(*args, **kwargs)

    def _real(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(_AOT_AUTOGRAD), name)
