"""A compile job: all that decides how a model is compiled, besides the model."""

from dataclasses import dataclass

from tensorglass.backends.interface import Backend
from tensorglass.options import Options


@dataclass(frozen=True)
class Job:
    """The user's options and the backend that they select, with what the entry point knows about the model.

    `driver.start_job` makes one.
    """

    options: Options
    backend: Backend
    # False for one of the graphs into which `torch.compile` cuts a model.
    is_whole_model: bool = True
    # A language model's weights are narrowed and quantized in blocks. `head` is the path of its output layer.
    is_language_model: bool = False
    head: str | None = None
    # For tensor parallelism: which shard of each layer this rank computes, and how many there are.
    shard: int = 0
    shards: int = 1
    # Whether a language model's int8 is the faster kind, with a scale for each channel, in all but its output layer.
    has_channel_scales: bool = False
