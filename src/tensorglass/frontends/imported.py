"""What every frontend hands to the driver."""

from dataclasses import dataclass

from tensorglass.ir.graph import Graph
from tensorglass.passes.matching import ConstantValue, literal_value
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.weights.store import Weights


@dataclass(frozen=True)
class ImportedModel:
    """A model in our IR, with all that compiling needs to know of it."""

    name: str
    graph: Graph
    signature: Signature
    weights: Weights
    # What runs the graph's fallbacks and collectives, if it has any.
    host: Host | None = None
    # Whether an exporter has written the model's norms, GELUs and biases out as arithmetic.
    is_decomposed: bool = False
    # Finds the constants in that arithmetic. ONNX keeps them as weights.
    constant_value: ConstantValue = literal_value
    # Whether the graph is from the pipeline's checkpoint, as an engine file's is, and so skips the passes before it.
    is_from_checkpoint: bool = False
