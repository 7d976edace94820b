"""The choice between the CPU and a GPU."""

from tensorglass.backends.cpu.isa import CpuTarget, select_target
from tensorglass.backends.cuda.target import CudaTarget, capability_in, is_cuda
from tensorglass.errors import OptionError
from tensorglass.options import Options

AnyTarget = CpuTarget | CudaTarget


def choose_target(options: Options, gpu: int | None = None) -> AnyTarget:
    """`gpu` is the one that the model's tensors are on."""
    if gpu is None and not is_cuda(options.target):
        return select_target(options.target, options.precision)
    if options.target is not None and not is_cuda(options.target):
        raise OptionError(f"target is {options.target!r}, but the model's tensors are on a GPU. Move them with .cpu().")
    for name, is_asked in (
        ("guard", options.guard),
        ("tune", options.tune),
        ("precision", options.precision != "float32"),
    ):
        if is_asked:
            advice = " For 16-bit floats, convert the model." * (name == "precision")
            raise OptionError(f"{name}={getattr(options, name)!r} is only for the CPU.{advice}")
    return CudaTarget(select_target(None), capability_in(options.target or "cuda"), gpu or 0, options.deterministic)


def host_of(target: AnyTarget) -> CpuTarget:
    """What computes the weights, and the values that the debugger makes on the side."""
    return target.host if isinstance(target, CudaTarget) else target
