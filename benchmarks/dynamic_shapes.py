"""One MiniLM engine for every shape up to 32 by 512: its agreement on random shapes, and its cost at 1 by 128."""

import random
import statistics
import timeit
from unittest import mock

import torch
from yardstick.workloads import build

import tensorglass as tg
from tensorglass.compiler import program_builder as assembly

SHAPES = 200
ROUNDS = 25


@torch.no_grad()
def main() -> None:
    model, inputs = build("minilm-1x128")
    sizes = {0: torch.export.Dim("batch", max=32), 1: torch.export.Dim("length", max=512)}
    examples = tuple(x.repeat(2, 1) for x in inputs)
    dynamic = tg.compile(model, examples, dynamic_shapes=((sizes, sizes),), strict=True)
    static = tg.compile(model, inputs, strict=True)

    ratios = []
    for _ in range(ROUNDS):
        times = [
            statistics.median(timeit.repeat(lambda e=e: e(*inputs), number=1, repeat=15)) for e in (dynamic, static)
        ]
        ratios.append(times[0] / times[1])
    print(f"At 1x128 the dynamic engine takes {statistics.median(ratios):.2f} times as long as the static one")

    assembly.compile_kernel = spy = mock.Mock(wraps=assembly.compile_kernel)
    draw, worst = random.Random(0).randint, 0.0
    for batch, length in [(1, 1), (32, 512), *((draw(1, 32), draw(1, 512)) for _ in range(SHAPES - 2))]:
        tokens = torch.randint(1000, 20000, (batch, length))
        mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
        row = draw(0, batch - 1)  # Eager on one row of each batch keeps the run short.
        got, want = dynamic(tokens, mask)[row], model(tokens[row, None], mask[row, None])[0]
        worst = max(worst, float((got - want).norm() / want.norm()))
    print(f"Over {SHAPES} shapes: {spy.call_count} kernels compiled, and a relative error of at most {worst:.1e}")


if __name__ == "__main__":
    main()
