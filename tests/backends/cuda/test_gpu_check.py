"""`make gpu-check` and `doctor`, as far as they go without a GPU."""

import importlib.metadata
import json
import sysconfig

import pytest
import torch
from support.gpus import simulated

from tensorglass.cli.main import main
from tools import gpu_check


@simulated
def test_the_gpu_check_can_be_rehearsed_a_part_at_a_time(tmp_path):
    output = tmp_path / "check.json"
    arguments = ["--rehearse", "--output", str(output), "-k", "warns_once or real_streams"]
    assert not gpu_check.main(["tests", *arguments])
    assert not gpu_check.main(["soak", "bert", "resnet", *arguments])
    report = json.loads(output.read_text())
    tests, soak, *races = report["parts"].values()
    assert all(part["passed"] for part in report["parts"].values()) and not report["passed"]  # Most tests did not run.
    assert report["environment"]["gpu"] is None and not tests["traced_with_cupti"]
    assert len(tests["right"]) == len(tests["skipped"]) == 1 and len(soak["errors"]) == 10
    assert all(len(race["tensorglass"]["turns_ms"]) > 1 for race in races)


def test_a_part_that_is_stopped_keeps_what_it_found(tmp_path, monkeypatch):
    (tmp_path / "tools").mkdir()
    script = "import sys, time, pathlib\npathlib.Path('new').write_text('{\"right\": [1]}')\n"
    (tmp_path / "tools/gpu_parts.py").write_text(script + "pathlib.Path('new').replace(sys.argv[2]); time.sleep(99)")
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "check_environment", lambda _: {"problems": []})
    monkeypatch.setitem(gpu_check.SECONDS, "tests", 3)
    assert gpu_check.main(["tests", "--output", str(tmp_path / "check.json")]) is True
    result = json.loads((tmp_path / "check.json").read_text())["parts"]["tests"]
    assert result["right"] == [1] and not result["passed"] and "stopped after 3 seconds" in result["problem"]


def test_all_that_is_missing_is_named_before_anything_runs(tmp_path, monkeypatch):
    def version(name, real=importlib.metadata.version):
        if name in ("expecttest", "cupti-python"):
            raise importlib.metadata.PackageNotFoundError(name)
        return "0.47.0" if name == "llvmlite" else real(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CC", "no-such-compiler")
    problems = gpu_check.main(["--output", str(tmp_path / "check.json")]).splitlines()
    wanted = ["in place of 0.47.0", "cupti-python", "expecttest", "no-such-compiler", "no GPU"]
    assert all(text in line for text, line in zip(wanted, problems, strict=True)) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("missing", ["no gcc or clang", "Python.h"])
def test_doctor_warns_that_triton_could_not_build_its_launchers(missing, tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("CC", raising=False)
    if missing == "Python.h":
        monkeypatch.setenv("CC", "sh")
        monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    else:
        monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["doctor", "--json"]) == 0
    (check,) = (x for x in json.loads(capfd.readouterr().out)["checks"] if x["name"] == "C compiler")
    assert check["status"] == "warning" and missing in check["detail"]
