"""Records which engine a comparison is of, so that it is never shown as another's."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tensorglass.engine.instance import Instance


@dataclass(frozen=True)
class ComparisonSubject:
    """What is known of a compared engine, in terms that hold for any target. An empty field is not known.

    Attributes:
        checksums: A CRC-32 of each of the model's weights, by name.
    """

    model: str = ""
    precision: str = ""
    checksums: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of(instance: Instance) -> "ComparisonSubject":
        """Describe an instance. Quantized weights are left out, since compiling again may round them differently."""
        quantized = instance.runner.program.quantized
        exact = [name for name in instance.weights if name not in quantized]
        checksums = {name: zlib.crc32(np.ravel(instance.weights[name]).view(np.uint8).data) for name in exact}
        return ComparisonSubject(instance.model, instance.options.precision, checksums)

    def why_not(self, instance: Instance) -> str | None:
        """Say what shows that this is not `instance`, or give None if nothing does."""
        if self.model and self.model != instance.model:
            return f"it is of '{self.model}', and the engine is of '{instance.model}'"
        if self.precision and self.precision != instance.options.precision:
            return f"it is of an engine in {self.precision}, and this one is in {instance.options.precision}"
        if self.checksums:
            for name, checksum in ComparisonSubject.of(instance).checksums.items():
                if self.checksums.get(name, checksum) != checksum:
                    return f"it is of an engine with other values of the weight '{name}'"
        return None
