"""The parts of tools/gpu_check.py, which starts this script once for each: `gpu_parts.py PART FINDINGS.json TESTS`."""

import json
import os
import random
import statistics
import sys
import time
import traceback
import warnings
from pathlib import Path

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
CONTENDERS = ("eager", "reduce-overhead", "tensorglass")
ROUNDS, MAX_ERROR = 9, 2e-2
WANTED_SPEED, WANTED_READY = 1.1, 1 / 3
SOAK_CALLS = 10_000 if DEVICE == "cuda" else 10
# A graph that replaces an idle one may have larger copies, and the allocator reserves up to 20 MiB at a time.
MAX_GROWTH_BYTES = 64 << 20
TINY_BERT = {"hidden_size": 96, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY_RESNET = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
# The gain of each residual branch's last norm. At the initial 1, random weights amplify float16's rounding until
# eager itself is 10% from float32, and no engine could be within MAX_ERROR of it. At this gain that is 0.4%.
RESIDUAL_GAIN = 0.2


class Findings(dict):
    """What a part has found so far. Its file is always whole, since the part may be killed at any time."""

    def __init__(self, path):
        self.path = Path(path)

    def add(self, **facts):
        self.update(facts)
        unfinished = self.path.with_suffix(".new")
        unfinished.write_text(json.dumps(self))
        unfinished.replace(self.path)


class Outcomes:
    """A pytest plugin that records each test as it ends."""

    def __init__(self, findings):
        self.findings, self.right, self.others = findings, [], {"failed": {}, "skipped": {}}

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.split("::", 1)[-1]
        if not report.passed:
            self.others[report.outcome][name] = report.longreprtext[-2000:]
        elif report.when == "call":
            self.right.append(name)
        self.findings.add(right=self.right, **self.others)

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)


def run_tests(findings, selection):
    import pytest

    arguments = ["-q", "-n", str(min(os.cpu_count(), 8)), "--dist", "worksteal", "-k", selection, "tests/backends/cuda"]
    # The first needs no GPU and is slow, and the second would start this script again.
    arguments += [f"--ignore=tests/backends/cuda/test_{name}.py" for name in ("cuda_cubins", "gpu_check")]
    outcomes = Outcomes(findings)
    passed = pytest.main(arguments, plugins=[outcomes]) == pytest.ExitCode.OK
    traced = "test_a_real_cupti_trace" in outcomes.right
    must_trace = DEVICE == "cuda" and not selection
    findings.add(selection=selection, traced_with_cupti=traced, passed=passed and (traced or not must_trace))


def bert():
    import torch
    import transformers

    model = transformers.BertModel(transformers.BertConfig(**TINY_BERT if DEVICE == "cpu" else {}))
    tokens = torch.randint(1000, (1, 8 if DEVICE == "cpu" else 128), device=DEVICE)
    return model.eval().to(DEVICE, torch.float16), tokens


def resnet():
    import torch
    import transformers

    model = transformers.ResNetModel(transformers.ResNetConfig(**TINY_RESNET if DEVICE == "cpu" else {}))
    side = 16 if DEVICE == "cpu" else 224
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # With statistics that fit, float16 does not overflow.
            layer.momentum = 1.0
        if name.endswith("layer.2.normalization"):
            layer.weight.fill_(RESIDUAL_GAIN)
    model.to(DEVICE).train()(torch.randn(8, 3, side, side, device=DEVICE))
    return model.eval().half(), torch.randn(1, 3, side, side, device=DEVICE, dtype=torch.float16)


def relative_error(got, expected):
    return float((got.float() - expected.float()).norm() / expected.float().norm())


def memory_in_use():
    """Count the bytes that are taken on the whole GPU, so that the driver's own, such as its graphs, count too."""
    import torch

    if DEVICE == "cpu":
        return 0
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


def soak(findings):
    """Call a small BERT with random shapes, and see that device memory is flat after the first tenth of the calls."""
    import torch
    import transformers

    import tensorglass as tg

    model = transformers.BertModel(transformers.BertConfig(**TINY_BERT)).eval().to(DEVICE, torch.float16)
    most_rows, longest = (8, 128) if DEVICE == "cuda" else (2, 9)
    shapes = ({0: torch.export.Dim("rows", max=8), 1: torch.export.Dim("length", max=128)},)
    example = torch.randint(1000, (2, 8), device=DEVICE)
    engine = tg.compile(model, (example,), dynamic_shapes=shapes, target="cuda", strict=True)
    draw, used, errors = random.Random(0), [], []
    for _ in range(10):
        for _ in range(SOAK_CALLS // 10):
            tokens = torch.randint(1000, (draw.randint(1, most_rows), draw.randint(8, longest)), device=DEVICE)
            got = engine(tokens)[0]
        errors.append(relative_error(got, model(tokens)[0]))
        used.append(memory_in_use())
        findings.add(used_bytes=used, errors=errors, graph_bytes=engine.report.graph_bytes)
    growth = max(used) - used[0]
    findings.add(growth_bytes=growth, passed=growth <= MAX_GROWTH_BYTES and all(x <= MAX_ERROR for x in errors))


def race(findings, model, x):
    """Race one model. Tensorglass goes first, and pays for starting Triton and for its check of the first result."""
    import torch

    import tensorglass as tg

    wait, repeat = (torch.cuda.synchronize, 50) if DEVICE == "cuda" else (lambda: None, 1)
    expected, calls = model(x)[0], {}
    makers = {
        "tensorglass": lambda: tg.compile(model, (x,), target="cuda", strict=True),
        "reduce-overhead": lambda: torch.compile(model, mode="reduce-overhead", disable=DEVICE == "cpu"),
        "eager": lambda: model,
    }
    for who, make in makers.items():
        start, calls[who] = time.perf_counter(), make()
        for _ in range(3):  # Both capture their graphs after the first call.
            got = calls[who](x)[0]
        error = relative_error(got, expected)
        findings.add(**{who: {"ready_s": time.perf_counter() - start, "error": error, "turns_ms": []}})
    for who in CONTENDERS * ROUNDS:
        start = time.perf_counter()
        for _ in range(repeat):
            calls[who](x)
            wait()
        findings[who]["turns_ms"].append(1e3 * (time.perf_counter() - start) / repeat)
    ours, peer = findings["tensorglass"], findings["reduce-overhead"]
    speed = statistics.median(a / b for a, b in zip(peer["turns_ms"], ours["turns_ms"], strict=True))
    ready = ours["ready_s"] / peer["ready_s"]
    met = speed >= WANTED_SPEED and ready <= WANTED_READY
    findings.add(passed=ours["error"] <= MAX_ERROR, speed_ratio=speed, ready_ratio=ready, targets_met=met)


def run(part, findings, selection):
    if part == "tests":
        return run_tests(findings, selection)
    import torch

    import tensorglass as tg

    warnings.simplefilter("error", tg.TensorglassWarning)  # Such as that no graph could be captured.
    warnings.filterwarnings("ignore", "The CUDA target is experimental")
    torch.manual_seed(0)
    with torch.no_grad():
        return soak(findings) if part == "soak" else race(findings, *{"bert": bert, "resnet": resnet}[part]())


def main(part, path, selection):
    findings = Findings(path)
    try:
        run(part, findings, selection)
    except Exception:
        findings.add(problem=traceback.format_exc()[-4000:])
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
