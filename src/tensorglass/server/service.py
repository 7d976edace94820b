"""What all of one application's requests share."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorglass as tg
from tensorglass.server.catalog import ModelCatalog
from tensorglass.server.limits import ServerLimits
from tensorglass.server.metrics import Metrics

# Enough that one long prompt's tokenizing holds up no other.
PREPARING_THREADS = 4


class Service:
    """The models, the limits, the metrics, and each model's worker threads, so that a slow one holds up no other."""

    def __init__(self, models: Mapping[str, Any], limits: ServerLimits, has_glass_box: bool) -> None:
        self.models = ModelCatalog(models)
        self.limits = limits
        self.has_glass_box = has_glass_box
        self.metrics = Metrics(self.models, limits)
        self.workers = {
            name: ThreadPoolExecutor(_thread_count(model, limits), "tensorglass-server")
            for name, model in models.items()
        }


def _thread_count(model: Any, limits: ServerLimits) -> int:
    """Choose the most threads that a model gets. They are started only as they are needed."""
    if isinstance(model, tg.Engine):
        return 1  # One call already uses all cores.
    if isinstance(model, tg.Transcriber):
        return limits.max_queue  # Each recording waits on a thread of its own, and all share batches.
    return PREPARING_THREADS
