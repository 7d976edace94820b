"""Run the application of `tensorglass serve` as replicas on Ray Serve. It needs the extra `ray`.

From this folder: serve run ray_serve:build model=/shared/smol.tg replicas=2 cores=4
"""

import os
from pathlib import Path

from ray import serve

import tensorglass as tg
from tensorglass.server import ServerLimits, create_app


# Ray sends a replica no more than this, and answers 503 once as many again wait in a proxy.
@serve.deployment(max_ongoing_requests=ServerLimits.max_queue, max_queued_requests=ServerLimits.max_queue)
@serve.ingress()
class Replica:
    def __init__(self, path: str, threads: int) -> None:
        self.models = {Path(path).stem: tg.load(path, threads=threads)}

    def __serve_build_asgi_app__(self):
        return create_app(self.models, api_key=os.environ.get("TENSORGLASS_API_KEY"))


def build(arguments: dict[str, str]) -> serve.Application:
    """Deploy `replicas` copies of the saved `model`, each with its own `cores`. Every node must see the file."""
    cores = int(arguments.get("cores", 1))
    deployment = Replica.options(num_replicas=int(arguments.get("replicas", 2)), ray_actor_options={"num_cpus": cores})
    return deployment.bind(os.path.abspath(arguments["model"]), cores)
