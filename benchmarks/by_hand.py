"""Races an embedder and a reranker against the yardstick's `by_hand` alone, call by call.

The two run the same matmuls, so `jobs.py`'s few long turns can't tell them apart on a shared machine.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "yardstick"))

import jobs

ENCODER_JOBS = ("embed-256", "embed-query", "rerank-50")
SECONDS = 12


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    for job in sys.argv[1:] or ENCODER_JOBS:
        for precision in "float32", "int8":
            with tempfile.TemporaryDirectory() as folder:
                builders, _ = jobs.JOBS[job][1](precision, Path(folder))
                by_hand = builders["by_hand"]()
                ours = builders["tensorglass"]()
            leads = []
            end = time.perf_counter() + SECONDS
            while time.perf_counter() < end:
                # A short call is repeated, so that its weights are in the cache as they are for a stream of queries.
                repeats = 20 if job == "embed-query" else 1
                theirs, own = (statistics.median(seconds_of(x) for _ in range(repeats)) for x in (by_hand, ours))
                leads.append(theirs / own)
            print(f"{job} {precision}: {statistics.median(leads):.3f}x over {len(leads)} pairs", flush=True)


if __name__ == "__main__":
    main()
