"""Where each traced operator came from: its module, the user's line, and which module's output it is."""

import functools
import itertools
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._pytree import tree_leaves

from tensorglass.ir.graph import Source

_FRAME = re.compile(r'File "(.*?)", line (\d+)')
_TORCH, _OURS = (str(folder) + "/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))
_TAG = "tensorglass_names"


def operator_name(target: Any) -> str:
    """Such as `aten.add`, whichever overload it is."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target.overloadpacket)
    return str(getattr(target, "__name__", target))


def source_of(node: fx.Node) -> Source:
    calls = list(_module_calls(node).values())
    return Source(
        operator_name(node.target), calls[-1] if calls else "", *users_line(node.meta.get("stack_trace") or "")
    )


@functools.lru_cache(maxsize=1024)
def users_line(trace: str) -> tuple[str, int]:
    """The innermost frame outside PyTorch, or inside it if the model is only PyTorch's layers."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(trace) if not file.startswith(_OURS)]
    outside = [frame for frame in frames if not frame[0].startswith((_TORCH, "<eval_with_key>"))]
    return (outside or frames or [("", 0)])[-1]


def is_users(file: str) -> bool:
    return not file.startswith((_TORCH, _OURS))


def users_stack_level() -> int:
    """The `stacklevel` at which the caller's warning points to the user's own line."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((n for n, file in enumerate(files, 1) if is_users(file) and not file.endswith("contextlib.py")), 1)


def _users_frame(stack: traceback.StackSummary) -> traceback.StackSummary:
    inside = list(itertools.dropwhile(lambda frame: frame.name != "forward", stack))
    users = [frame for frame in inside if is_users(frame.filename)]
    return traceback.StackSummary.from_list((users or [frame for frame in inside if frame.name == "forward"])[-1:])


def _module_calls(node: fx.Node) -> dict[str, str]:
    """The calls that were open when `node` ran, outermost first, as {key of the call: module path}."""
    return {key: plain_path(path) for key, (path, _) in (node.meta.get("nn_module_stack") or {}).items()}


@functools.lru_cache(maxsize=4096)
def plain_path(path: str) -> str:
    """Dynamo spells a path as the Python that reaches it, such as `L['self']._modules['layers'][0]`."""
    path = re.sub(r"getattr\((.*), '(\w+)'\)", r"\1.\2", path)
    path = re.sub(r"^[LG]\[.*?\]|\._modules(?=\[)", "", path)
    return re.sub(r"\['?(.*?)'?\]", r".\1", path).lstrip(".")


def numbered(path: str, call: int, output: int) -> str:
    return path + f"@{call}" * (call > 0) + f":{output}" * (output > 0)


def named_modules(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Those that take hooks, other than the model itself."""
    return [(path, m) for path, m in model.named_modules() if path and not isinstance(m, torch.jit.ScriptModule)]


def tensors_in(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


@contextmanager
def annotating(model: torch.nn.Module) -> Iterator[None]:
    """While `model` is traced, record the user's line of each node, and mark the nodes that modules return."""
    calls: Counter[str] = Counter()

    def start(module: torch.nn.Module, args: Any) -> None:
        if (mode := get_proxy_mode()) is not None:
            # Export would keep only the frames named `forward`, and lose the line in a function or a helper.
            vars(mode.tracer)["_filter_traceback_frames"] = _users_frame

    def tag(path: str, module: torch.nn.Module, args: Any, output: Any) -> None:
        # Dynamo traces the branches of `torch.cond`, and the hooks of any module in them.
        if torch.compiler.is_dynamo_compiling() or (mode := get_proxy_mode()) is None:
            return
        for number, tensor in enumerate(tensors_in(output)):
            if (slot := get_proxy_slot(tensor, mode.tracer, None)) is not None:
                if not tensor.is_inference() and tensor._version:
                    # Its node may predate a write through a view, or turn into that view's base when functionalized.
                    slot.proxy = get_proxy_slot(torch.ops.aten.alias.default(tensor), mode.tracer).proxy
                meta = slot.proxy.node.meta
                names = (*meta.get("custom", {}).get(_TAG, ()), numbered(path, calls[path], number))
                meta["custom"] = {**meta.get("custom", {}), _TAG: names}
        calls[path] += 1

    hooks = [module.register_forward_hook(functools.partial(tag, path)) for path, module in named_modules(model)]
    hooks.append(model.register_forward_pre_hook(start))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def module_outputs(nodes: Iterable[fx.Node]) -> dict[str, fx.Node]:
    """Names such as `encoder.layer.3`. A module's second call adds `@1`, and its second tensor `:1`."""
    tensors = [node for node in nodes if isinstance(node.meta.get("val"), Tensor)]
    # When a tagged node was decomposed, all its parts have the tag, and the last is the result.
    tagged = {name: node for node in tensors for name in node.meta.get("custom", {}).get(_TAG, ())}
    return tagged or _escaping_values(tensors)


def _escaping_values(nodes: list[fx.Node]) -> dict[str, fx.Node]:
    """For a graph that someone else traced: a call's outputs are the values made inside it and used outside."""
    calls: dict[tuple[str, str], list[fx.Node]] = {}
    for node in nodes:
        for key, path in _module_calls(node).items() if node.op == "call_function" else ():
            if path and any(
                user.op == "output" or key not in user.meta.get("nn_module_stack", {}) for user in node.users
            ):
                calls.setdefault((key, path), []).append(node)
    names: list[tuple[str, fx.Node]] = []
    seen: Counter[str] = Counter()
    for (_, path), outputs in calls.items():
        # The order in which it returned several is not known, so they get names that no hook would give them.
        names += [(numbered(path, seen[path], 0) + f"#{n}" * (len(outputs) > 1), x) for n, x in enumerate(outputs)]
        seen[path] += 1
    order = {node: n for n, node in enumerate(nodes)}
    return dict(sorted(names, key=lambda item: (order[item[1]], -item[0].count("."))))
