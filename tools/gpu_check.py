"""Checks the CUDA target on this machine's GPU, races it, and writes one JSON file. It needs no network.

python tools/gpu_check.py [--output FILE] [--rehearse]

`--rehearse` runs the same steps on the CPU under Triton's interpreter, on tiny models. Its times mean nothing.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "src"))

# The races have the GPU to themselves, so the parts run one after another, and these limits add up to under 8 minutes.
TEST_SECONDS, RACE_SECONDS = 210, 120
MODELS, CONTENDERS = ("bert", "resnet"), ("eager", "reduce-overhead", "tensorglass")
ROUNDS, MAX_ERROR = 9, 2e-2
WANTED_SPEED, WANTED_READY = 1.1, 1 / 3


def run_tests(folder, selection):
    command = [sys.executable, "-m", "pytest", "-q", "-n", str(min(os.cpu_count(), 8)), "--dist", "worksteal"]
    command += [
        "tests/backends/cuda",
        "--ignore",
        "tests/backends/cuda/test_cuda_cubins.py",
        "-k",
        selection,
        f"--junitxml={folder}/tests.xml",
    ]
    try:
        finished = subprocess.run(command, cwd=ROOT, timeout=TEST_SECONDS)
        cases = ElementTree.parse(f"{folder}/tests.xml").iter("testcase")
    except (subprocess.TimeoutExpired, OSError) as error:
        return {"passed": False, "problem": str(error)}
    found = {"right": [], "failure": {}, "error": {}, "skipped": {}}
    for case in cases:
        if (outcome := next((x for x in case if x.tag in found), None)) is None:
            found["right"].append(case.get("name"))
        else:
            found[outcome.tag][case.get("name")] = outcome.get("message", "")[:2000]
    return {"passed": finished.returncode == 0, **found}


def build(name, device):
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "bert":
        tiny = {"hidden_size": 96, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.BertModel(transformers.BertConfig(**tiny if device == "cpu" else {}))
        return model.eval().to(device, torch.float16), torch.randint(
            1000, (1, 8 if device == "cpu" else 128), device=device
        )
    tiny = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    model, side = (
        transformers.ResNetModel(transformers.ResNetConfig(**tiny if device == "cpu" else {})),
        16 if device == "cpu" else 224,
    )
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # With statistics that fit, float16 does not overflow.
            layer.momentum = 1.0
    model.to(device).train()(torch.randn(8, 3, side, side, device=device))
    return model.eval().half(), torch.randn(1, 3, side, side, device=device, dtype=torch.float16)


def race(name, device):
    """In its own process, with empty caches. Tensorglass goes first, and pays for starting Triton and its check."""
    import torch

    import tensorglass as tg

    warnings.filterwarnings("ignore", "The CUDA target is experimental")
    wait, repeat = (torch.cuda.synchronize, 50) if device == "cuda" else (lambda: None, 1)
    with torch.no_grad():
        model, x = build(name, device)
        expected, calls, facts = model(x)[0].float(), {}, {}
        makers = {
            "tensorglass": lambda: tg.compile(model, (x,), target="cuda", strict=True),
            "reduce-overhead": lambda: torch.compile(model, mode="reduce-overhead", disable=device == "cpu"),
            "eager": lambda: model,
        }
        for who, make in makers.items():
            start, calls[who] = time.perf_counter(), make()
            for _ in range(3):  # Both capture their graphs after the first call.
                got = calls[who](x)[0].float()
            error = float((got - expected).norm() / expected.norm())
            facts[who] = {"ready_s": time.perf_counter() - start, "error": error, "turns_ms": []}
        for who in CONTENDERS * ROUNDS:
            start = time.perf_counter()
            for _ in range(repeat):
                calls[who](x)
                wait()
            facts[who]["turns_ms"].append(1e3 * (time.perf_counter() - start) / repeat)
    ours, peer = facts["tensorglass"], facts["reduce-overhead"]
    speed = statistics.median(a / b for a, b in zip(peer["turns_ms"], ours["turns_ms"], strict=True))
    ready = ours["ready_s"] / peer["ready_s"]
    met = speed >= WANTED_SPEED and ready <= WANTED_READY
    return {
        "passed": ours["error"] <= MAX_ERROR,
        "speed_ratio": speed,
        "ready_ratio": ready,
        "targets_met": met,
        **facts,
    }


def run_race(name, device, folder):
    caches = {f"{tool}_CACHE_DIR": f"{folder}/{name}/{tool}" for tool in ("TENSORGLASS", "TRITON", "TORCHINDUCTOR")}
    command = [sys.executable, __file__, "--race", name, device]
    try:
        finished = subprocess.run(
            command, env=os.environ | caches, timeout=RACE_SECONDS, capture_output=True, text=True
        )
    except subprocess.TimeoutExpired as error:
        return {"passed": False, "problem": str(error)}
    if finished.returncode:
        return {"passed": False, "problem": finished.stderr[-4000:]}
    return json.loads(finished.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", default="gpu-check.json")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--race", nargs=2, help=argparse.SUPPRESS)
    options, start = parser.parse_args(), time.perf_counter()
    if options.race:
        return print(json.dumps(race(*options.race)))
    import torch

    if not options.rehearse and not torch.cuda.is_available():
        return "PyTorch finds no GPU. `make test-cuda` checks what can be checked without one."
    os.environ["TRITON_INTERPRET"], os.environ["HF_HUB_OFFLINE"] = str(int(options.rehearse)), "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    device = "cpu" if options.rehearse else "cuda"
    report = {"gpu": None if options.rehearse else torch.cuda.get_device_name(), "python": platform.python_version()}
    report |= {package: importlib.metadata.version(package) for package in ("torch", "triton")}
    with tempfile.TemporaryDirectory() as folder:
        report["tests"] = run_tests(folder, "warns_once or real_streams" if options.rehearse else "")
        report["races"] = {name: run_race(name, device, folder) for name in MODELS}
    report["traced_with_cupti"] = "test_a_real_cupti_trace" in report["tests"].get("right", ())
    report["passed"] = all(part["passed"] for part in (report["tests"], *report["races"].values()))
    report["passed"] &= options.rehearse or report["traced_with_cupti"]
    Path(options.output).write_text(json.dumps(report | {"seconds": time.perf_counter() - start}, indent=1))
    for name, result in report["races"].items():
        print(name, {key: result[key] for key in ("speed_ratio", "ready_ratio", "problem") if key in result})
    print(f"{'Passed' if report['passed'] else 'Failed'}. The details are in {options.output}.")
    return not report["passed"]


if __name__ == "__main__":
    sys.exit(main())
