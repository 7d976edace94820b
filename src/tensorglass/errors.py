"""The exceptions and warnings. Where PyTorch raises a built-in type for the same mistake, ours is that type too."""


class TensorglassError(Exception):
    """The base of every error that Tensorglass raises."""


class UnsupportedOperator(TensorglassError, NotImplementedError):
    """An operator has no native code, and PyTorch can't or may not run it."""


class UnsupportedSystem(TensorglassError, RuntimeError):
    """This operating system or processor can't run the code."""


class OptionError(TensorglassError, ValueError):
    """An option or an environment variable has a value that can't be used."""


class CaptureError(TensorglassError, RuntimeError):
    """The model can't be traced into a graph."""


class FileError(TensorglassError, OSError, ValueError):
    """A file can't be read or written, or is not what it should be."""


class InputError(TensorglassError, TypeError, ValueError, RuntimeError):
    """A call's arguments are not what the engine was compiled for."""


class IndexOutOfRange(TensorglassError, IndexError, RuntimeError):
    """A kernel met an index that lies outside the tensor."""


class DivisionByZero(TensorglassError, ZeroDivisionError, RuntimeError):
    """A kernel met an integer division by zero."""


class NotFinite(TensorglassError, FloatingPointError):
    """With `check_finite=True`, a step made NaN or infinity. The attributes say where in the model."""

    operator = module = file = kernel = ""
    line = 0


class OutOfMemory(TensorglassError, MemoryError):
    """A call needs more than `memory_limit`, or the system refused the memory for a call, for weights or for a file."""


class PlanError(TensorglassError, ValueError):
    """A buffer can't be booked or planned as it is described, or memory does not fit its plan."""


class UnknownKey(TensorglassError, KeyError):
    """Nothing was booked under a key, or no tensor has a name."""

    def __str__(self) -> str:
        return str(self.args[0])


class ViewError(TensorglassError, TypeError, ValueError, RuntimeError, BufferError):
    """An object's memory can't be viewed or exported, or a view can't be changed in that way."""


class StrayAccess(TensorglassError, RuntimeError):
    """In guard mode, a kernel touched memory outside its buffers. This is a fault in Tensorglass."""


class RankFailure(TensorglassError, RuntimeError):
    """Another rank died, did not answer in time, or was asked for something else."""


class RankInterrupted(RankFailure, InterruptedError):
    """Another rank was interrupted, so this one's call ends too. No request is lost, and the model can go on."""


class QueueFull(TensorglassError, RuntimeError):
    """A request loop with a bounded queue has no room for another request."""


class WrongResult(TensorglassError, RuntimeError):
    """A CUDA engine's first result is not PyTorch's."""


class InvalidGraph(TensorglassError):
    """A graph breaks the IR's rules. This is a fault in Tensorglass, not in the model."""


class TensorglassWarning(UserWarning):
    """The answer is right, but another runtime computed it, the cache can't be used, or a recording is incomplete."""
