"""Which GPU a program is for."""

import re
from dataclasses import dataclass

from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.errors import OptionError

# Once `make gpu-check` has passed on a GPU, engines need no longer warn and check their first result.
PROVEN_ON_HARDWARE = False
# Triton's matrix instructions for bfloat16 start here.
MIN_CAPABILITY = 80


@dataclass(frozen=True)
class CudaTarget:
    """`host` prepares the weights. Without a `capability`, Triton compiles for the GPU that it finds."""

    host: CpuTarget
    capability: int | None = None
    device: int = 0
    deterministic: bool = False

    @property
    def architecture(self) -> str:
        return self.host.architecture

    @property
    def features(self) -> tuple[str, ...]:
        return (*self.host.features, *["deterministic"] * self.deterministic)

    def as_built(self) -> "CudaTarget":
        return self

    def __str__(self) -> str:
        return "cuda" + f":sm_{self.capability}" * bool(self.capability)


def is_cuda(name: str | None) -> bool:
    return (name or "").startswith("cuda")


def capability_in(name: str) -> int | None:
    found = re.fullmatch(r"cuda(?::sm_(\d{2,3}))?", name)
    if not found or int(found[1] or MIN_CAPABILITY) < MIN_CAPABILITY:
        raise OptionError(f"There is no target {name!r}. A GPU is 'cuda', or 'cuda:sm_{MIN_CAPABILITY}' or later.")
    return int(found[1]) if found[1] else None
