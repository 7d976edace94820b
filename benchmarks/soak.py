"""Loads `tensorglass serve` with twice what it can serve, mixed with disconnects and bad requests, and checks it.

It passes if every request got its right answer or a refusal, no page of the KV cache is held afterwards, memory stayed
flat, and /health always answered.
"""

import argparse
import asyncio
import contextlib
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from http_load import ask, ask_all, serving

import tensorglass as tg

CHAT = "/v1/chat/completions"
QUEUE = 16
# Small, so that the prefix cache fills while the server warms up, and is evicted from throughout.
CACHE_BYTES = 64 << 20
# Answers that are known from running alone. Any other request is new, and so finds nothing in the prefix cache.
KNOWN_REQUESTS = 8
# For each good request, this many that disconnect and as many that are bad come on top.
DISORDER = 0.15
ANSWER_SECONDS = 120
HEALTH_SECONDS = 2
# The most that memory may grow from the second quarter of the run to the last.
MEMORY_GROWTH = 0.03
WORDS = ["river", "stone", "engine", "winter", "garden", "market", "letter", "signal", "harbour", "lantern", "north"]
SCHEMA = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}


def good_request(draw):
    words = " ".join(draw.choices(WORDS, k=draw.randint(3, 80)))
    body = {"messages": [{"role": "user", "content": f"Write a story with: {words}"}], "temperature": 0.8}
    body |= {"max_tokens": draw.randint(4, 48), "seed": draw.randrange(1 << 30), "stream": draw.random() < 0.5}
    constrained = {"response_format": {"type": "json_schema", "json_schema": {"name": "story", "schema": SCHEMA}}}
    return body | draw.choice([{}, {}, {}, {"n": 2}, {"logprobs": True, "top_logprobs": 2}, constrained])


def bad_request(draw):
    """Make a request that must be refused, and give the status that it should get."""
    good = good_request(draw)
    return draw.choice(
        [
            (b'{"messages": [', 400),
            (b"[" * 5000, 400),
            (b" " * (5 << 20), 413),
            (good | {"model": "absent"}, 404),
            (good | {"temperature": -1}, 400),
            (good | {"n": 1000}, 400),
            (good | {"messages": [{"role": "user", "content": "word " * 20000}]}, 400),
            (good | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}}, 400),
            (good | {"tensors": ["*"], "n": 1}, 403),
        ]
    )


def texts_of(body, reply):
    """Give each choice's text, or None if the reply is not a whole answer."""
    if not body["stream"]:
        return {x["index"]: x["message"]["content"] for x in reply.json()["choices"]}
    if b"data: [DONE]" not in reply.body:
        return None
    texts = {}
    for choice in (x for event in reply.events() for x in event["choices"]):
        texts[choice["index"]] = texts.get(choice["index"], "") + choice["delta"].get("content", "")
    return texts


async def read_metrics(port):
    """Add up each metric over its labels."""
    totals = Counter()
    for name, value in re.findall(r"^(\w+)(?:{.*})? (\S+)$", (await ask(port, "/metrics")).body.decode(), re.M):
        totals[name] += float(value)
    return totals


class Soak:
    def __init__(self, port):
        self.port = port
        self.draw = random.Random(0)
        self.known = []
        self.outcomes = Counter()
        self.faults = Counter()
        self.health_times = []
        self.memory = []

    async def measure_capacity(self):
        """Learn some answers alone, and give the requests a second that a full queue gets through."""
        bodies = [good_request(self.draw) for _ in range(KNOWN_REQUESTS)]
        replies, _ = await ask_all(self.port, CHAT, bodies, clients=1)
        self.known = [(body, texts_of(body, reply)) for body, reply in zip(bodies, replies, strict=True)]
        bodies = [good_request(self.draw) for _ in range(6 * QUEUE)]
        _, seconds = await ask_all(self.port, CHAT, bodies, clients=QUEUE)
        return len(bodies) / seconds

    async def run(self, seconds, rate):
        """Send good requests at random moments, `rate` a second, however slowly they are answered."""
        kinds = [self.send_good, self.send_and_leave, self.send_bad]
        weights = [1, DISORDER, DISORDER]
        watcher = asyncio.create_task(self.watch())
        arrival = time.monotonic()
        end = arrival + seconds
        async with asyncio.TaskGroup() as group:
            while (arrival := arrival + self.draw.expovariate(rate * sum(weights))) < end:
                await asyncio.sleep(arrival - time.monotonic())
                group.create_task(self.guarded(self.draw.choices(kinds, weights)[0]))
        watcher.cancel()

    async def guarded(self, send):
        try:
            await asyncio.wait_for(send(), ANSWER_SECONDS)
        except (OSError, ValueError, KeyError) as error:
            self.faults[f"{send.__name__} got no answer: {error!r}"] += 1

    async def send_good(self):
        body, expected = self.draw.choice(self.known) if self.draw.random() < 0.2 else (good_request(self.draw), None)
        reply = await ask(self.port, CHAT, body)
        self.outcomes[f"good: {reply.status}"] += 1
        if reply.status == 429:
            return
        if reply.status != 200 or not (texts := texts_of(body, reply)):
            self.faults[f"a good request got {reply.status} and no whole answer"] += 1
        elif expected and texts != expected:
            self.faults["an answer was not the one that it is alone"] += 1

    async def send_and_leave(self):
        body = good_request(self.draw) | {"max_tokens": 2000, "ignore_eos": True}
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ask(self.port, CHAT, body), self.draw.choice([0.002, 0.05, 0.5]))
        self.outcomes["left early"] += 1

    async def send_bad(self):
        body, status = bad_request(self.draw)
        reply = await ask(self.port, CHAT, body)
        self.outcomes[f"bad: {reply.status}"] += 1
        if reply.status not in (status, 429) or not reply.json()["error"]["message"]:
            self.faults[f"a bad request got {reply.status} in place of {status}"] += 1

    async def watch(self):
        while True:
            await self.guarded(self.check_health)
            await asyncio.sleep(0.5)

    async def check_health(self):
        start = time.monotonic()
        reply = await ask(self.port, "/health")
        self.health_times.append(time.monotonic() - start)
        if reply.status != 200 or self.health_times[-1] > HEALTH_SECONDS:
            self.faults["/health was late or failed"] += 1
        self.memory.append((await read_metrics(self.port))["process_resident_memory_bytes"])


async def soak(server, seconds):
    run = Soak(server.port)
    capacity = await run.measure_capacity()
    print(f"It serves {capacity:.1f} requests a second, and gets {2 * capacity:.1f} for {seconds} s.", flush=True)
    await run.run(seconds, 2 * capacity)
    await asyncio.sleep(2)  # For the last disconnects to be noticed.
    metrics = await read_metrics(server.port)
    for name in "cache_pages_held", "queue_length", "sequences_running", "sequences_waiting":
        if left := metrics[f"tensorglass_{name}"]:
            run.faults[f"{name} is {left:.0f} at the end"] += 1
    if errors := server.log.read_text().count("Traceback"):
        run.faults["the server logged a traceback"] += errors
    quarter = len(run.memory) // 4
    early, late = statistics.median(run.memory[quarter : 2 * quarter]), statistics.median(run.memory[-quarter:])
    if late > early * (1 + MEMORY_GROWTH):
        run.faults["memory grew"] += 1

    print("Requests:", ", ".join(f"{outcome} x{count}" for outcome, count in sorted(run.outcomes.items())))
    print(f"Pages held at the end: {metrics['tensorglass_cache_pages_held']:.0f}")
    print(f"Memory: {early / 2**20:.1f} MiB in the second quarter, {late / 2**20:.1f} MiB in the last")
    usual, worst = 1e3 * statistics.median(run.health_times), 1e3 * max(run.health_times)
    print(f"/health: median {usual:.1f} ms, worst {worst:.0f} ms")
    print("\n".join(f"FAULT x{count}: {fault}" for fault, count in run.faults.items()) or "No faults.")
    return 1 if run.faults else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a file")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--precision", default="int4", help="for a model that is given by name")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.model
        if not os.path.isfile(path):
            path = Path(folder, "model.tg")
            tg.LanguageModel(arguments.model, arguments.precision).save(path)
        with serving(path, "--max-queue", QUEUE, "--cache-bytes", CACHE_BYTES) as server:
            return asyncio.run(soak(server, arguments.seconds))


if __name__ == "__main__":
    sys.exit(main())
