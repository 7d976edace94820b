"""The memory planner on hard problems, and its speed on large ones.

    python benchmarks/planner.py FOLDER [--seconds 5]

FOLDER holds MiniMalloc's "challenging" problems (github.com/google/minimalloc), named as in `A.1048576.csv`.
"""

import argparse
import csv
import pathlib
import random
import time

import tensorglass as tg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    for path in sorted(options.folder.glob("*.csv")):
        with path.open() as file:
            buffers = [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]
        name, capacity, _ = path.name.split(".")
        quick, searched = (
            tg.memory.plan(buffers, 1, seconds).size / int(capacity) for seconds in (None, options.seconds)
        )
        print(f"{name}: {quick:.3f} of the capacity by default, {searched:.3f} in {options.seconds:g} s")
    draw = random.Random(0).randint
    for longest in (10, 10_000):
        buffers = [(first := draw(0, 10_000), first + draw(1, longest), draw(1, 1 << 20)) for _ in range(10_000)]
        start = time.perf_counter()
        plan = tg.memory.plan(buffers)
        took, ratio = time.perf_counter() - start, plan.size / plan.lower_bound
        print(f"10,000 buffers that live up to {longest:,} steps: {took:.2f} s, {ratio:.3f} of the bound")


if __name__ == "__main__":
    main()
