"""The operator for a detector's greedy non-maximum suppression."""

from dataclasses import dataclass

from tensorglass.ir.operators import Operator
from tensorglass.ir.types import DType, TensorType


@dataclass(frozen=True)
class Suppress(Operator):
    """Selects each class's boxes in order of score, and skips a box that overlaps a selected one too much.

    The operands are:
    - `boxes[image, box, 4]`: the low edges along two axes, and then the high ones.
    - `scores[image, class, box]`. Among equal scores the first box wins, and NaN is never selected.
    - The most boxes for a class, and the most intersection over union that a selected pair may have.
    - Optionally, a floor that a score must exceed.

    A row of the result, `[image, class, 1 + box]`, has a count and then that many boxes. The rest is not written.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) in (4, 5) and operands[1].rank == 3, "boxes, scores and limits", operands)
        images, classes, count = operands[1].shape
        number = TensorType((), DType.F32)
        tensors = [TensorType(shape, DType.F32) for shape in ((images, count, 4), (images, classes, count))]
        expected = (*tensors, TensorType((), DType.I64), number, number)
        self.require(operands == expected[: len(operands)], "boxes, scores and limits", operands)
        return TensorType((images, classes, 1 + count), DType.I32)
