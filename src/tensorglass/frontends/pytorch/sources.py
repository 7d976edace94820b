"""Records where each traced operator came from: its module, the user's line, and which module's output it is."""

import functools
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._pytree import tree_leaves

from tensorglass.ir.graph import Source

_FRAME = re.compile(r'File "(.*?)", line (\d+)')
_TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_OUR_FOLDER = f"{Path(__file__).parents[2]}/"
# The key in a node's `meta["custom"]` that lists the module outputs which that node is.
_TAG = "tensorglass_names"


def operator_name(target: Any) -> str:
    """Name an FX node's target without its overload, such as `aten.add`."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target.overloadpacket)
    return str(getattr(target, "__name__", target))


def source_of(node: fx.Node) -> Source:
    """Return a node's operator name, the path of the innermost module that called it, and the user's line."""
    paths = list(_module_calls(node).values())
    file, line = users_line(node.meta.get("stack_trace") or "")
    return Source(operator_name(node.target), paths[-1] if paths else "", file, line)


@functools.lru_cache(maxsize=1024)
def users_line(trace: str) -> tuple[str, int]:
    """Find the file and line of a formatted traceback's innermost frame outside PyTorch and Tensorglass.

    If the model is only PyTorch's layers, the innermost frame inside PyTorch is used.
    """
    frames = [(file, int(line)) for file, line in _FRAME.findall(trace) if not file.startswith(_OUR_FOLDER)]
    outside = [frame for frame in frames if not frame[0].startswith((_TORCH_FOLDER, "<eval_with_key>"))]
    return (outside or frames or [("", 0)])[-1]


def shorten_stack_traces(module: fx.GraphModule) -> None:
    """Cut each node's stack trace down to the user's line. Dynamo's take megabytes, which live as long as the graph."""
    nodes = [node for node in module.graph.nodes if node.stack_trace]
    # Not through the cache, which would keep the long ones.
    lines = {trace: users_line.__wrapped__(trace) for trace in {node.stack_trace for node in nodes}}
    for node in nodes:
        node.stack_trace = _stack_trace(*lines[node.stack_trace])


def _stack_trace(file: str, line: int) -> str:
    return f'File "{file}", line {line}' if file else ""


def is_user_file(file: str) -> bool:
    """Whether a source file is outside both PyTorch and Tensorglass."""
    return not file.startswith((_TORCH_FOLDER, _OUR_FOLDER))


def users_stack_level() -> int:
    """Return the `stacklevel` at which the caller's `warnings.warn` points to the user's own line."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    for level, file in enumerate(files, 1):
        if is_user_file(file) and not file.endswith("contextlib.py"):
            return level
    return 1


def _innermost_user_frame() -> FrameType | None:
    """Find the user's innermost frame within the model's call, or failing that, the innermost `forward`."""
    users = None
    forward = None
    frame: FrameType | None = sys._getframe()
    while frame:
        if users is None and is_user_file(frame.f_code.co_filename):
            users = frame
        if frame.f_code.co_name == "forward":
            if users:
                return users
            forward = forward or frame
        frame = frame.f_back
    return forward


def _record_users_lines(tracer: Any) -> None:
    """Have `tracer` give each new node the user's line as its stack trace.

    Export would format the whole stack, which is slow, and then keep only the frames named `forward`, which loses the
    line in a function or a helper.
    """
    create_node = tracer.create_node

    def create_node_with_line(*args: Any, **kwargs: Any) -> Any:
        node = create_node(*args, **kwargs)
        if not node.stack_trace and (frame := _innermost_user_frame()):
            node.stack_trace = _stack_trace(frame.f_code.co_filename, frame.f_lineno)
        return node

    if tracer.record_stack_traces:
        tracer.record_stack_traces = False
        tracer.create_node = create_node_with_line


def _module_calls(node: fx.Node) -> dict[str, str]:
    """Map the key of each module call that encloses `node` to the module's path, from the outermost call in."""
    return {key: plain_path(path) for key, (path, _) in (node.meta.get("nn_module_stack") or {}).items()}


@functools.lru_cache(maxsize=4096)
def plain_path(path: str) -> str:
    """Turn Dynamo's expression for a module, such as `L['self']._modules['layers'][0]`, into `layers.0`."""
    path = re.sub(r"getattr\((.*), '(\w+)'\)", r"\1.\2", path)
    path = re.sub(r"^[LG]\[.*?\]|\._modules(?=\[)", "", path)
    return re.sub(r"\['?(.*?)'?\]", r".\1", path).lstrip(".")


def numbered(path: str, call: int, output: int) -> str:
    """Name one output of one call of the module at `path`, as `path@call:output`. A number that is 0 is left out."""
    name = path
    if call > 0:
        name += f"@{call}"
    if output > 0:
        name += f":{output}"
    return name


def named_modules(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """List the submodules that accept hooks, with their paths. The model itself is left out."""
    return [(path, m) for path, m in model.named_modules() if path and not isinstance(m, torch.jit.ScriptModule)]


def tensors_in(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


@contextmanager
def annotating(model: torch.nn.Module) -> Iterator[None]:
    """While `model` is traced, record the user's line of each node, and mark the nodes that modules return."""
    calls: Counter[str] = Counter()

    def record_lines(module: torch.nn.Module, args: Any) -> None:
        if (mode := get_proxy_mode()) is not None:
            _record_users_lines(mode.tracer)

    def tag_outputs(path: str, module: torch.nn.Module, args: Any, output: Any) -> None:
        # Dynamo traces the branches of `torch.cond`, and the hooks of any module in them.
        if torch.compiler.is_dynamo_compiling():
            return
        mode = get_proxy_mode()
        if mode is None:
            return
        for number, tensor in enumerate(tensors_in(output)):
            _tag(mode.tracer, tensor, numbered(path, calls[path], number))
        calls[path] += 1

    hooks = [m.register_forward_hook(functools.partial(tag_outputs, path)) for path, m in named_modules(model)]
    hooks.append(model.register_forward_pre_hook(record_lines))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _tag(tracer: Any, tensor: Tensor, name: str) -> None:
    """Mark the node that `tracer` has for `tensor`, if any, as the module output called `name`."""
    slot = get_proxy_slot(tensor, tracer, None)
    if slot is None:
        return
    if not tensor.is_inference() and tensor._version:
        # Its node may predate a write through a view, or turn into that view's base when functionalized.
        slot.proxy = get_proxy_slot(torch.ops.aten.alias.default(tensor), tracer).proxy
    meta = slot.proxy.node.meta
    custom = meta.get("custom", {})
    meta["custom"] = {**custom, _TAG: (*custom.get(_TAG, ()), name)}


def module_outputs(nodes: Iterable[fx.Node]) -> dict[str, fx.Node]:
    """Map the name of each submodule's output, such as `encoder.layer.3`, to the node that computes it.

    A module's second call adds `@1` to the name, and its second tensor `:1`.
    """
    tensors = [node for node in nodes if isinstance(node.meta.get("val"), Tensor)]
    # When a tagged node was decomposed, all its parts have the tag, and the last is the result.
    tagged = {name: node for node in tensors for name in node.meta.get("custom", {}).get(_TAG, ())}
    return tagged or _escaping_values(tensors)


def _escaping_values(nodes: list[fx.Node]) -> dict[str, fx.Node]:
    """Infer the modules' outputs in a graph that `annotating` did not tag, and name them.

    A call's outputs are the values that are made inside it and used outside.
    """
    calls: dict[tuple[str, str], list[fx.Node]] = {}
    for node in nodes:
        if node.op != "call_function":
            continue
        for key, path in _module_calls(node).items():
            if path and _is_used_outside(node, key):
                calls.setdefault((key, path), []).append(node)

    named: list[tuple[str, fx.Node]] = []
    call_counts: Counter[str] = Counter()
    for (_, path), outputs in calls.items():
        name = numbered(path, call_counts[path], 0)
        call_counts[path] += 1
        if len(outputs) == 1:
            named.append((name, outputs[0]))
        else:
            # The order in which it returned them is not known, so they get names that no hook would give them.
            named += [(f"{name}#{n}", output) for n, output in enumerate(outputs)]

    position = {node: n for n, node in enumerate(nodes)}

    def graph_order_then_innermost(item: tuple[str, fx.Node]) -> tuple[int, int]:
        name, node = item
        return position[node], -name.count(".")

    return dict(sorted(named, key=graph_order_then_innermost))


def _is_used_outside(node: fx.Node, call_key: str) -> bool:
    """Whether the graph returns `node`, or uses it outside the module call with this key."""
    return any(user.op == "output" or call_key not in user.meta.get("nn_module_stack", {}) for user in node.users)
