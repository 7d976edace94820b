"""What profiling costs and covers, and how near the largest matmuls come to the measured FMA peak."""

import statistics

import torch
from turns import build, median_seconds, ratio

import tensorglass as tg
from tensorglass.events.events import Kind
from tensorglass.profiler import roofline
from tensorglass.system.cores import available_cores


def cost_and_coverage(workload):
    model, inputs = build(workload)
    engine, plain, traced, covered = tg.compile(model, inputs), [], [], []
    for _ in range(60):
        plain.append(median_seconds(lambda: engine(*inputs), repeat=5))
        with tg.profile() as profile:
            traced.append(median_seconds(lambda: engine(*inputs), repeat=5))
        for call in (x for x in profile.events if x.kind is Kind.CALL):
            own = (x for x in profile.events if (x.correlation, x.line) == (call.correlation, call.line))
            covered.append(sum(x.end - x.start for x in own if x is not call) / (call.end - call.start))
    added = statistics.median(slow - quick for slow, quick in zip(traced, plain, strict=True))
    print(
        f"{workload}: profiling takes {ratio(traced, plain):.3f}x as long, or {added * 1e6:.0f} us more, "
        f"and covers {statistics.median(covered):.1%} of a call"
    )


def share_of_peak(workload):
    """The peak moves with the machine's load, so it is measured again in each round."""
    model, inputs = build(workload)
    engine, shares = tg.compile(model, inputs), {}
    for _ in range(9):
        roofline.forget_peaks()
        peak = roofline.measure(available_cores(), {"float32"})["peaks"]["float32"]
        with tg.profile() as profile:
            median_seconds(lambda: engine(*inputs), repeat=3)
        for row in profile.rows():
            if row.name.startswith("matmul") and row.share > 0.1:
                shares.setdefault(row.where, []).append((row.flops / row.calls / row.p50, peak, row.share))
    for where, rounds in shares.items():
        rates, peaks, parts = zip(*rounds, strict=True)
        print(
            f"{workload} {where}: {statistics.median(parts):.0%} of the time, {statistics.median(rates) / 1e9:.0f} "
            f"of {statistics.median(peaks) / 1e9:.0f} GFLOP/s, {ratio(rates, peaks):.0%}"
        )


if __name__ == "__main__":
    with torch.no_grad():
        for workload in "minilm-1x128", "minilm-1x16", "mobilenetv2-1", "mlp-1":
            cost_and_coverage(workload)
        share_of_peak("bert-1x128")
        share_of_peak("minilm-32x128")
