"""The recipe for Ray Serve survives the death of a replica. `make test-ray` runs this, with only loopback."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import tempfile
import time

import pytest
from support.paths import ROOT
from support.serving import HOST, Endpoint, finish, wait_until

import tensorglass as tg

PORT = 8000  # Nothing else is in the namespace.
MODEL = ROOT / "tests/fixtures/language-1.tg"
COMPLETIONS = "/v1/completions"


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("Ray listens on every interface, so this runs only where there is none but loopback.")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a file there.
    monkeypatch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")  # On a busy machine the proxy starts slowly.
    monkeypatch.syspath_prepend(ROOT / "examples")
    import ray
    from ray import serve

    # A socket's path may not be as long as pytest's folders are.
    with tempfile.TemporaryDirectory() as folder:
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address=HOST,
            _temp_dir=folder,
        )
        try:
            serve.start(http_options={"host": HOST, "port": PORT})
            yield serve
        finally:
            ray.shutdown()


def replica_pids(serve):
    (deployment,) = (
        serve.context._get_global_client().get_serve_details()["applications"]["default"]["deployments"].values()
    )
    return {x["pid"] for x in deployment["replicas"] if x["state"] == "RUNNING"}


def state_of_some_replica(server):
    """Give the process id of the replica that answers, and how many requests it holds."""
    text = server.ask("/metrics").body.decode()
    return int(re.search(r'pid="(\d+)"', text)[1]), int(re.search(r"^tensorglass_queue_length (\d+)", text, re.M)[1])


def body_for(seed):
    return json.dumps({"prompt": "Once", "max_tokens": 8, "temperature": 1, "seed": seed}).encode()


def text_of(answer):
    return answer.json["choices"][0]["text"] if answer.status == 200 else None


def test_killing_a_replica_loses_only_its_requests_and_the_service_recovers(cluster):
    import ray_serve

    llm = tg.load(MODEL, threads=1)
    cluster.run(ray_serve.build({"model": MODEL, "replicas": "2"}))
    server = Endpoint(PORT)
    victim, survivor = replica_pids(cluster)
    connections = []

    def held_by_each():
        """Give how many requests the victim and the survivor hold, once that accounts for them all."""
        held = {}

        def is_whole():
            held.update([state_of_some_replica(server)])
            return len(held) == 2 and sum(held.values()) == len(connections)

        wait_until(is_whole)
        return held[victim], held[survivor]

    # The last byte of each is held back, so they stay in flight for as long as the test likes.
    while min(held := held_by_each()) < 2:
        body = body_for(len(connections))
        connections.append(server.begin(COMPLETIONS, body[:-1], {"Content-Length": len(body)}))
    os.kill(victim, signal.SIGKILL)

    answered = 0
    for seed, connection in enumerate(connections):
        text = None
        with contextlib.suppress(http.client.HTTPException, ConnectionError):
            connection.send(b"}")
            text = text_of(finish(connection))
        assert text in (None, llm.generate("Once", 8, temperature=1, seed=seed))
        answered += text is not None
    print(f"The victim held {held[0]} requests and the survivor {held[1]}. After the kill {answered} were answered.")
    assert answered == held[1]

    def check_an_answer():
        assert text_of(server.ask(COMPLETIONS, body_for(0))) == llm.generate("Once", 8, temperature=1, seed=0)

    def has_recovered():
        check_an_answer()
        time.sleep(0.5)
        pids = replica_pids(cluster)
        return len(pids) == 2 and victim not in pids

    wait_until(has_recovered, seconds=180)
    # The new replica serves by itself too.
    os.kill(survivor, signal.SIGKILL)
    wait_until(lambda: survivor not in replica_pids(cluster))
    check_an_answer()
