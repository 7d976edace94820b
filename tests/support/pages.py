"""Models for the tests of the report page, and ways to write and read one."""

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import tensorglass as tg
from tensorglass.cli.main import main


def chain(layers=6, width=8):
    """Give equal layers, which share one kernel and have names that are parts of many texts, and an input."""
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))), torch.randn(4, width)


def onnx_chain(changed=None):
    """Give three layers named as PyTorch's exporter names them, and an input. One may have `changed` weights."""
    nodes = []
    weights = []
    value = "x"
    for n in range(3):
        weight = np.random.default_rng(n).standard_normal((8, 8), np.float32) + (n == changed)
        weights.append(numpy_helper.from_array(weight, f"layers.{n}.weight"))
        weights.append(numpy_helper.from_array(weight[0], f"layers.{n}.bias"))
        for kind, operands in ("MatMul", [f"layers.{n}.weight"]), ("Add", [f"layers.{n}.bias"]), ("Tanh", []):
            name = f"/layers.{n}/{kind}"
            nodes.append(helper.make_node(kind, [value, *operands], [f"{name}_output_0"], name))
            value = f"{name}_output_0"
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 8]) for name in ("x", value))
    graph = helper.make_graph(nodes, "layers", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), np.ones((4, 8), np.float32)


def profile_of(*calls):
    """Profile calls, each given as an engine and its arguments."""
    with tg.profile() as profile:
        for engine, *args in calls:
            engine(*args)
    return profile


def report_of(engine, folder, comparison=None, profile=None):
    engine.save_report(folder / "report.html", comparison, profile)
    return folder / "report.html"


def inspected(engine_file, folder, *flags):
    assert main(["inspect", str(engine_file), "--html", str(folder / "inspected.html"), *map(str, flags)]) == 0
    return folder / "inspected.html"


def listed_steps(page):
    return [int(x) for x in page.locator("#steps tbody td:first-child").all_inner_texts()]


def chosen_steps(page):
    return [int(x) for x in page.locator("#steps .chosen td:first-child").all_inner_texts()]
