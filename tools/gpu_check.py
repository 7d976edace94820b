"""Checks the CUDA target on this machine's GPU, races it, and writes one JSON file. It needs no network.

python tools/gpu_check.py [PART ...] [--output FILE] [-k TESTS] [--rehearse]

Each part has a process and a time limit of its own, and writes what it finds as it goes. Naming parts runs only those,
and keeps the others' results in the file.

`--rehearse` runs the same steps on the CPU under Triton's interpreter, on tiny models. Its times mean nothing.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "src"))

# The races have the GPU to themselves, so the parts run one after another. These limits only end a part that hangs.
# Each part compiles everything with empty caches, so a tight one would fail a sound run on a slow host.
SECONDS = {"tests": 540, "soak": 180, "bert": 300, "resnet": 300}
# The interpreter is far slower than a GPU.
REHEARSAL_FACTOR = 3
EXTRAS = ("cuda", "transformers", "onnx")
FOR_TESTS = ("pytest", "pytest-xdist", "hypothesis", "expecttest", "onnxruntime")


def requirements(rehearse):
    """List what the parts need, from pyproject.toml, since the package may not be installed."""
    from packaging.requirements import Requirement

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = EXTRAS if rehearse else (*EXTRAS, "cupti")
    listed = [*project["dependencies"], *(x for extra in extras for x in project["optional-dependencies"][extra])]
    return [Requirement(x) for x in dict.fromkeys([*listed, *FOR_TESTS])]


def check_packages(rehearse):
    """Give the versions of the packages that the parts need, and a line for each that is missing or too old."""
    if not importlib.util.find_spec("packaging"):
        return {}, ["Install packaging, which is missing. It is needed to check the other packages."]
    versions, problems = {}, []
    for requirement in requirements(rehearse):
        try:
            versions[requirement.name] = version = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            problems.append(f"Install {requirement}, which is missing.")
            continue
        if not requirement.specifier.contains(version, prereleases=True):
            problems.append(f"Install {requirement}, in place of {version}.")
    return versions, problems


def check_environment(rehearse):
    """Describe the packages, the compiler and the GPU, with all that stands in the way of a run under "problems"."""
    versions, problems = check_packages(rehearse)
    found = {"python": platform.python_version(), "packages": versions, "gpu": None, "problems": problems}
    if rehearse or "torch" not in versions:
        return found
    import torch

    from tensorglass.errors import UnsupportedSystem
    from tensorglass.system.toolchain import find_c_compiler

    try:
        found["compiler"] = find_c_compiler()
    except UnsupportedSystem as error:
        problems.append(str(error))
    if torch.cuda.is_available():
        found["gpu"] = torch.cuda.get_device_name()
    else:
        problems.append("PyTorch finds no GPU. `make test-cuda` checks what can be checked without one.")
    return found


def run_part(name, options):
    """Run one part in a process of its own, with empty caches, and yield what it has found so far, as that grows."""
    limit = SECONDS[name] * (REHEARSAL_FACTOR if options.rehearse else 1)
    with tempfile.TemporaryDirectory() as folder:
        findings = Path(folder, "findings.json")
        findings.write_text("{}")
        environment = os.environ | {
            f"{x}_CACHE_DIR": f"{folder}/{x}" for x in ("TENSORGLASS", "TRITON", "TORCHINDUCTOR")
        }
        environment |= {"TRITON_INTERPRET": str(int(options.rehearse)), "HF_HUB_OFFLINE": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, ROOT / "tools/gpu_parts.py", name, findings, options.k]
        start = time.monotonic()
        process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
        try:
            while process.poll() is None and time.monotonic() - start < limit:
                yield json.loads(findings.read_text()) | {"passed": False, "problem": "It did not finish."}
                time.sleep(0.5)
        finally:
            code = process.poll()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With pytest's workers, which would go on using the GPU.
            process.wait()
        result = json.loads(findings.read_text()) | {"seconds": time.monotonic() - start}
    if code != 0:
        problem = f"It was stopped after {limit} seconds." if code is None else f"It exited with {code}."
        result = {"problem": problem} | result | {"passed": False}
    yield result


def save(report, path):
    """Write the report whole or not at all, since this process may be killed at any time."""
    parts = [report["parts"].get(name, {}) for name in SECONDS]
    report["passed"] = all(part.get("passed") and not part.get("selection") for part in parts)
    unfinished = path.with_name(f"{path.name}.new")
    unfinished.write_text(json.dumps(report, indent=1))
    unfinished.replace(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(SECONDS))
    parser.add_argument("--output", type=Path, default="gpu-check.json")
    parser.add_argument("-k", default="", metavar="TESTS", help="pytest's expression for the tests to run")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args(arguments)
    for name in set(options.parts) - set(SECONDS):
        parser.error(f"there is no part {name!r}. The parts are {', '.join(SECONDS)}")

    environment = check_environment(options.rehearse)
    if environment["problems"]:
        return "\n".join(environment["problems"])
    report = {"environment": environment, "parts": {}}
    if options.parts and options.output.exists():
        earlier = json.loads(options.output.read_text())
        report = earlier if earlier.get("environment") == environment else report
    names = options.parts or list(SECONDS)
    for name in names:
        for result in run_part(name, options):
            report["parts"][name] = result
            save(report, options.output)
        shown = ("passed", "speed_ratio", "ready_ratio", "growth_bytes", "problem")
        print(name, {key: result[key] for key in shown if key in result}, flush=True)
    passed = all(report["parts"][name]["passed"] for name in names)
    print(f"{'Passed' if passed else 'Failed'}: {', '.join(names)}. The details are in {options.output}.")
    return not passed


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running part is ended too.
    sys.exit(main())
