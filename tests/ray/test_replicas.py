"""The recipe for Ray Serve survives the death of a replica. `make test-ray` runs this, with only loopback."""

import contextlib
import http.client
import json
import os
import signal
import socket
import tempfile

import pytest
from support import language_models
from support.paths import ROOT
from support.serving import HOST, Endpoint, wait_until

PORT = 8000  # Nothing else is in the namespace.
STREAMS = 8
# So long that no stream ends before the kill.
TOKENS = 1000


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("Ray listens on every interface, so this runs only where there is none but loopback.")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a file there.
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


def text_of(response):
    """Read the rest of a stream. Returns None if it is cut off."""
    with contextlib.suppress(http.client.IncompleteRead, ConnectionError):
        *events, last = response.read().strip().split(b"\n\n")
        if last == b"data: [DONE]":
            return "".join(json.loads(x.removeprefix(b"data: "))["choices"][0]["text"] for x in events)
    return None


def test_killing_a_replica_loses_only_its_requests_and_the_service_recovers(cluster, tmp_path):
    import ray_serve

    llm = language_models.with_tokenizer(language_models.make_tokenizer("gpt2"))
    llm.save(tmp_path / "tiny.tg")
    cluster.run(ray_serve.build({"model": tmp_path / "tiny.tg", "replicas": "2"}))
    server = Endpoint(PORT)
    victim, survivor = replica_pids(cluster)

    settings = {"temperature": 1, "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    connections = [server.begin("/v1/completions", {"prompt": "Once", "seed": n} | settings) for n in range(STREAMS)]
    responses = [x.getresponse() for x in connections]  # So a replica holds each of them now.
    assert {x.status for x in responses} == {200}
    assert server.metric("queue_length") > 0
    os.kill(victim, signal.SIGKILL)

    whole = {seed: text for seed, response in enumerate(responses) if (text := text_of(response)) is not None}
    assert 0 < len(whole) < STREAMS
    alone = llm.generate(["Once"] * len(whole), TOKENS, temperature=1, seed=list(whole), stop_tokens=())
    assert list(whole.values()) == alone
    # Only the survivor has counted any request. It had just these, so the rest were the victim's.
    assert wait_until(lambda: server.metric("requests_total", route="completions")) == len(whole)

    def ask():
        answer = server.ask("/v1/completions", {"prompt": "Once"})
        assert (answer.status, answer.json["choices"][0]["text"]) == (200, expected)

    def has_recovered():
        ask()
        pids = replica_pids(cluster)
        return len(pids) == 2 and victim not in pids

    expected = llm.generate("Once", 16)
    wait_until(has_recovered, seconds=180)
    assert survivor in replica_pids(cluster)
    # The new replica serves by itself too.
    os.kill(survivor, signal.SIGKILL)
    wait_until(lambda: survivor not in replica_pids(cluster))
    ask()
    print(f"The kill lost {STREAMS - len(whole)} of {STREAMS} streams.")
