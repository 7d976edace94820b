"""Translates a functional ATen graph to our IR. A call that can't be translated falls back to PyTorch."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tensorglass.errors import CaptureError
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.frontends.imported import ImportedModel
from tensorglass.frontends.pytorch.control_flow import import_cond, import_while_loop
from tensorglass.frontends.pytorch.fallbacks import TorchFallbacks, is_tensor
from tensorglass.frontends.pytorch.lowerings import Lowering
from tensorglass.frontends.pytorch.lowerings.shapes import window_index
from tensorglass.frontends.pytorch.policy import Policy
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.frontends.pytorch.shape_guards import traced_guards
from tensorglass.frontends.pytorch.sources import module_outputs, operator_name, source_of
from tensorglass.frontends.pytorch.storages import STORAGE_READERS
from tensorglass.frontends.pytorch.symbols import LateCondition, Symbols
from tensorglass.frontends.pytorch.translator import Translator
from tensorglass.frontends.pytorch.workarounds import is_masked_select_bound, unfolded_base
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.shape_guards import bounds_guards, check_late_bounds, non_negative_guard
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Alias, Graph, Node, Source
from tensorglass.ir.operators import Full, HostCall, Input, Iota, Operator, Scatter, State, Weight
from tensorglass.ir.sizes import Size, typical
from tensorglass.ir.types import DType, TensorType
from tensorglass.program.formulas import Computed
from tensorglass.program.signature import Argument, Signature
from tensorglass.runtime.pytorch.collectives import WAITS, library_call
from tensorglass.runtime.pytorch.host import CallArgument, TorchHost
from tensorglass.runtime.pytorch.weights import TorchWeights

aten = torch.ops.aten

# Assertions that tracing has already checked.
_REDUNDANT_ASSERTIONS = (
    "aten._assert_tensor_metadata",
    "aten.sym_constrain_range",
    "aten.sym_constrain_range_for_size",
)
_ITEM_READERS = (aten.item.default, aten._local_scalar_dense.default)
_SIZE_ARITHMETIC: dict[Operator, Callable[[Size, Size], Size]] = {
    pw.ADD: operator.add,
    pw.SUBTRACT: operator.sub,
    pw.MULTIPLY: operator.mul,
}
_CONTROL_FLOW: dict[Any, Callable[..., list[Any]]] = {
    torch.ops.higher_order.cond: import_cond,
    torch.ops.higher_order.while_loop: import_while_loop,
}


@dataclass(frozen=True, kw_only=True)
class ImportedTorchModel(ImportedModel):
    """A model imported from PyTorch, whose weights are still PyTorch's tensors."""

    weights: TorchWeights
    host: TorchHost
    # Copies of the weights that only the host can hold, such as complex ones.
    host_weights: dict[str, Tensor]


@tracing.span(Kind.COMPILE, "import the graph")
def import_graph(
    name: str, module: fx.GraphModule, roles: Roles, policy: Policy, has_control: bool = False
) -> ImportedTorchModel:
    """Translate a functional ATen graph to our IR. `name` is what reports, profiles and the cache call the model.

    Loops and sizes that the data decides fall back to PyTorch, unless the target `has_control`.
    """
    return _AtenImporter(module, roles, policy, has_control).run(name)


def _size_in(x: Node) -> Size | None:
    """Give the value of an int64 scalar that the model computes from sizes alone, as by `torch.tensor(length) * 2`."""
    if x.type != TensorType((), DType.I64):
        return None
    if isinstance(x.op, Iota | Full):
        return x.op.value if isinstance(x.op, Iota) else int(x.op.literal)
    if x.op not in _SIZE_ARITHMETIC:
        return None
    left, right = map(_size_in, x.inputs)
    return None if left is None or right is None else _SIZE_ARITHMETIC[x.op](left, right)


def _bounds_storage_offset(assertion: fx.Node) -> bool:
    """Tell whether an assertion is export's own that a view's storage offset is not negative, which always holds."""
    return any(
        condition.target is operator.ge
        and condition.args[1] == 0
        and getattr(condition.args[0], "target", None) is aten.sym_storage_offset.default
        for condition in assertion.all_input_nodes
    )


def _same(value: Any) -> Any:
    """Return `value`. As a host call, this brings a Python object into the graph, which records this name."""
    return value


class _AtenImporter:
    """The state of one import, which walks an FX graph in order and gives each of its nodes a value in our IR."""

    def __init__(self, module: fx.GraphModule, roles: Roles, policy: Policy, has_control: bool) -> None:
        self.module = module
        self.roles = roles
        self.policy = policy
        fakes = [node.meta.get("val") for node in module.graph.nodes]
        device = "cuda" if any(getattr(fake, "is_cuda", False) for fake in fakes) else "cpu"
        fake_modes = [fake.fake_mode for fake in fakes if hasattr(fake, "fake_mode")]
        self.g = Lowering(has_control)
        self.symbols = Symbols(roles.minimums, device)
        self.fallbacks = TorchFallbacks(self.g, self.symbols)
        self.translator = Translator(self.g, self.symbols, fake_modes[-1] if fake_modes else None)
        # What each FX node became: a node, a list of nodes, a size or a Python constant.
        self.values: dict[fx.Node, Any] = {}
        self.arguments: list[Argument] = []
        self.weight_nodes: dict[str, Node] = {}
        self.weight_tensors: dict[str, Tensor] = {}
        self.host_weights: dict[str, Tensor] = {}
        self.finished_collectives: set[fx.Node] = set()  # These need no waiting for.
        self.guards = dict(roles.guards)

    def run(self, model_name: str) -> ImportedTorchModel:
        """Import the placeholders, the calls, the outputs and the mutations, in that order."""
        self._declare_symbols()
        self._import_placeholders()
        self._import_body(self.module)

        self.g.sources = (Source("output"),)
        outputs = []
        output_orders = []
        for result in self.roles.outputs:
            output, order = self._output(result)
            outputs.append(output)
            output_orders.append(order)
        updates = self._updates()

        graph = Graph(
            nodes=self.g.nodes,
            inputs=[node for node in self.g.nodes if isinstance(node.op, Input)],
            outputs=outputs,
            updates=updates,
            names=self._named_values(),
            weights={name: Alias.of(node) for name, node in self.weight_nodes.items() if isinstance(node.op, Weight)},
        )
        weights = TorchWeights(dict(self.weight_tensors))
        # Cycles keep the importer alive for a while, and it must not keep the model's weights.
        self.weight_tensors.clear()
        return ImportedTorchModel(
            name=model_name,
            graph=check_late_bounds(graph),
            signature=self._signature(output_orders),
            weights=weights,
            host=self.fallbacks.host,
            host_weights=self.host_weights,
        )

    def _declare_symbols(self) -> None:
        """Create a symbol for each dynamic size that the arguments determine."""
        for node in self.roles.arguments:
            name = self.roles.names[node]
            fake = node.meta.get("val")
            if isinstance(fake, Tensor) and not fake.is_nested:
                for axis, size in enumerate(fake.shape):
                    self.symbols.declare(size, f"{name}.shape[{axis}]")
            else:
                self.symbols.declare(fake, name)

    def _import_placeholders(self) -> None:
        self.values |= self.roles.fixed
        for node in self.roles.arguments:
            self.values[node] = self._argument(node)
        for node, tensor in self.roles.weights.items():
            if node.users or node in self.roles.updates:
                self.values[node] = self._weight(self.roles.names[node], tensor)

    def _argument(self, node: fx.Node) -> Any:
        """Add an argument to the signature, and return its value: a size, an `Input`, or an object on the host."""
        name = self.roles.names[node]
        fake = node.meta.get("val")
        self.g.sources = (Source("input"),)
        host_argument = Argument(name)
        try:
            if isinstance(fake, torch.SymInt):
                size = self.symbols.size(fake)
                self.arguments.append(Argument(name, (size,)))
                return size
            if isinstance(fake, Tensor) and not fake.is_nested:
                shape = tuple(map(self.symbols.size, fake.shape))
                # If kernels can't hold this type of tensor, each call still checks its shape and dtype.
                host_argument = Argument(name, shape, foreign_dtype=str(fake.dtype).removeprefix("torch."))
                return self._input(name, self.symbols.type(fake), self.roles.orders.get(node))
        except Unsupported:
            pass
        self.arguments.append(host_argument)
        return self.fallbacks.call(_same, [CallArgument(len(self.arguments) - 1)], {})

    def _input(self, name: str, tensor_type: TensorType, order: tuple[int, ...] | None) -> Node:
        """Add a tensor to the signature. If it is supplied with its axes in `order`, a view puts them back."""
        if order is not None:
            tensor_type = replace(tensor_type, shape=tuple(tensor_type.shape[axis] for axis in order))
        self.arguments.append(Argument(name, tensor_type.shape, tensor_type.dtype))
        x = self.g.add(Input(name, tensor_type))
        return x if order is None else self.g.permute(x, [order.index(axis) for axis in range(x.rank)])

    def _weight(self, name: str, tensor: Tensor) -> Node:
        """Return the node for a weight: a `Weight`, a `State` if the model updates it, or else a copy on the host.

        Tied weights come with the same name, and become one node.
        """
        self.g.sources = (Source("weight", name.rpartition(".")[0]),)
        if name in self.weight_nodes:
            return self.weight_nodes[name]
        try:
            tensor_type = self.symbols.type(tensor)
        except Unsupported:
            self.host_weights[name] = tensor.detach().clone()
            return self.fallbacks.call(torch.clone, [self.host_weights[name]], {})  # An output may be a view of it.
        is_updated = any(self.roles.names[target] == name for target in self.roles.updates)
        op = State(name, tensor_type) if is_updated else Weight(name, tensor_type)
        self.weight_nodes[name] = self.g.add(op)
        self.weight_tensors[name] = tensor
        return self.weight_nodes[name]

    def _import_body(self, module: fx.GraphModule, prefix: str = "") -> None:
        """Import the attributes and calls of the model's graph or a branch's. `prefix` goes before weights' names."""
        for node in module.graph.nodes:
            if node.op == "get_attr":
                attribute = operator.attrgetter(str(node.target))(module)
                if isinstance(attribute, Tensor):
                    attribute = self._weight(f"{prefix}{node.target}", attribute)
                self.values[node] = attribute
            elif node.op == "call_function":
                self.g.sources = (source_of(node),)
                self.g.label = node.name
                self.values[node] = self._call(node)
            value = self.values.get(node)
            fake = node.meta.get("val")
            if is_tensor(value) and isinstance(fake, Tensor):
                self.translator.storages.register(fake, value)

    def _call(self, node: fx.Node) -> Any:
        """Import one call, and return its value. Special cases come first, and then the general path."""
        values: Any = map_arg((node.args, node.kwargs), self.values.__getitem__)
        args, kwargs = values
        if operator_name(node.target) in _REDUNDANT_ASSERTIONS or is_masked_select_bound(node):
            return None
        if node.target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if (written := self._write_back(node, args)) is not None:
            return written
        if (communicated := self._collective(node, args)) is not None:
            return communicated
        return self._native_or_fallback(node, args, kwargs)

    def _write_back(self, node: fx.Node, args: Any) -> Node | None:
        """Import a call that functionalization left to store a mutation's result. Returns None for any other call.

        These are the `copy_` into a mutated input, and the rebuilding of a tensor that was written through `unfold`.
        """
        if node.target is aten.copy_.default and node.args[0] in self.roles.updates and is_tensor(args[0]):
            return self._cast_like(args[1], args[0])
        base = unfolded_base(node)
        if base is None:
            return None
        table = self.values[base]
        windows, _, dim, _, step = args
        if not (is_tensor(table) and is_tensor(windows)):
            return None
        index = window_index(windows.shape, dim, step)
        return self.g.add(Scatter(index, (), wraps=False), table, self.g.cast(windows, table.dtype))

    def _collective(self, node: fx.Node, args: Any) -> Node | None:
        """Import a collective as a blocking library call, and a wait for one as a no-op. Returns None otherwise."""
        name = operator_name(node.target)
        if name in WAITS and isinstance(args[0], Node):
            if node.all_input_nodes[0] not in self.finished_collectives:
                return None
            self.finished_collectives.add(node)
            return args[0]
        collective = library_call(name, args)
        if not collective or not is_tensor(args[0]):
            return None
        self.finished_collectives.add(node)
        result = self.g.add(HostCall(name, collective, reason="", has_effects=True), args[0])
        return self.fallbacks.adopt(result, node.meta.get("val"))

    def _native_or_fallback(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Turn a call into a size, a shape guard or native nodes. If that fails, undo the attempt and call PyTorch."""
        target = node.target
        fake = node.meta.get("val")
        node_count = len(self.g.nodes)
        late_sizes = dict(self.symbols.late)
        reason = ""
        try:
            if target in _ITEM_READERS and is_tensor(args[0]):
                self.symbols.bind(fake, _size_in(args[0]))
            if isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool):
                return self.symbols.number(fake)
            if type(fake) is int:
                return fake
            if target is aten._assert_scalar.default and _bounds_storage_offset(node):
                return None
            if target is aten._assert_scalar.default and isinstance(args[0], Computed):
                asserted = node.all_input_nodes[0].meta["val"].node.expr
                self.guards[asserted] = ""
                return None
            if target is aten._assert_scalar.default and isinstance(args[0], LateCondition):
                self.g.require(args[0].slack, f"a size that the data decides breaks an assumption ({args[1]})")
                return None
            if target in _CONTROL_FLOW:
                return self._control_flow(node, args)
            if isinstance(target, OpOverload):
                return self._translate(node, target, (args, kwargs))
            if isinstance(target, torch._ops.HigherOrderOperator):
                raise Unsupported("there is no kernel for it")
        except Unsupported as refusal:
            self._roll_back(node_count)
            self.symbols.late = late_sizes
            self.g.sources = (source_of(node),)
            reason = str(refusal)
        return self._fallback(node, args, kwargs, reason)

    def _roll_back(self, node_count: int) -> None:
        """Remove the nodes after the first `node_count`, except weights, which `weight_nodes` still refers to."""
        added = self.g.nodes[node_count:]
        self.translator.storages.forget(added)
        self.g.remove([x for x in added if not isinstance(x.op, Weight)])

    def _fallback(self, node: fx.Node, args: Any, kwargs: Any, reason: str) -> Node:
        """Have PyTorch make this call at run time, and let kernels read the result if its type is certain."""
        target = node.target
        if operator_name(target).startswith(("aten.sym_", "aten._assert_scalar")):
            reason = ""  # Arithmetic on sizes is no operator of the model's.
        # Our buffers are row-major whatever the traced strides were, so a view may have to copy.
        called = aten.reshape.default if target in (aten.view.default, aten._unsafe_view.default) else target
        result = self.fallbacks.call(called, args, kwargs, reason)
        if target is operator.getitem:
            producer_tags = getattr(node.all_input_nodes[0].target, "tags", ())
            # Tracing misjudges the shapes of some such operators' other results, as of `unique_consecutive`'s.
            if torch.Tag.dynamic_output_shape in producer_tags:
                return result
        return self.fallbacks.adopt(result, node.meta.get("val"))

    def _translate(self, node: fx.Node, op: OpOverload, values: Any) -> Any:
        """Translate an ATen call to native nodes. Raises `Unsupported` if the policy or an operand rules that out."""
        if str(op) not in STORAGE_READERS:  # PyTorch can't run these for us, since our buffers don't have its strides.
            self.policy.check(op)
        for operand in node.all_input_nodes:
            value = self.values[operand]
            if isinstance(value, LateCondition):
                raise Unsupported("an argument compares sizes that depend on the data")
            if isinstance(value, Node) and isinstance(value.op, HostCall):
                fake = operand.meta.get("val")
                if isinstance(fake, Tensor):
                    self.symbols.type(fake)  # Raises, with the reason why this tensor was not adopted.
                raise Unsupported("an argument is computed in Python")
        fakes = map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        return self.translator.translate(op, fakes, values, node.meta.get("val"), _unused_results(node))

    def _control_flow(self, node: fx.Node, args: Any) -> list[Any]:
        """Import a branch or a loop, and bind the late sizes of its results."""
        g = self.g

        def inline(module: fx.GraphModule, number: int, operands: Sequence[Any]) -> list[Any]:
            # A subgraph's late sizes are its own, and a loop's subgraphs are imported more than once.
            outer = dict(self.symbols.late), g.sources, g.label
            for placeholder, operand in zip(module.graph.find_nodes(op="placeholder"), operands, strict=True):
                self.values[placeholder] = operand
                self.symbols.bind(placeholder.meta.get("val"), operand)
            self._import_body(module, f"{node.name}.{number}.")
            self.symbols.late, g.sources, g.label = outer
            return tree_leaves(map_arg(module.graph.output_node().args[0], self.values.__getitem__))

        results: list[Any] = _CONTROL_FLOW[node.target](g, inline, *args)
        for fake, result in zip(tree_leaves(node.meta.get("val")), results, strict=False):
            self.symbols.bind(fake, result)
        return results

    def _output(self, result: Any) -> tuple[Node, tuple[int, ...]]:
        """Return an output's node and the order of its axes in memory, which is eager's so that views of it work."""
        value = self.values[result] if isinstance(result, fx.Node) else result
        if not isinstance(value, Node):
            return self.fallbacks.call(_same, [value], {}), ()
        if isinstance(value.op, HostCall):
            return value, ()
        fake = result.meta["val"]
        if fake.device.type != self.symbols.device:  # Kernels on a GPU also hold the CPU's scalar tensors.
            return self.fallbacks.call(Tensor.cpu, [value], {}, "its result is to be on the CPU"), ()
        strides = [typical(self.symbols.size(stride)) for stride in fake.stride()]
        order = list(range(value.rank))
        # Broadcast axes and those of size 1 keep their places. The rest are sorted by decreasing stride.
        movable = [axis for axis in order if value.shape[axis] != 1 and strides[axis]]
        by_stride = sorted(movable, key=lambda axis: -strides[axis])
        for position, axis in zip(movable, by_stride, strict=True):
            order[position] = axis
        return self.g.permute(value, order), tuple(order)

    def _updates(self) -> dict[Node, Node]:
        """Map each input or state that the model mutates to the value that it holds after the call."""
        updates = {}
        for placeholder, result in self.roles.updates.items():
            target = self.values[placeholder]
            if not (is_tensor(target) and is_tensor(self.values[result])):
                name = self.roles.names[placeholder]
                raise CaptureError(f"The model changes '{name}' in place, and no kernel can hold that tensor.")
            updates[target] = self._cast_like(self.values[result], target)
        return updates

    def _cast_like(self, value: Node, target: Node) -> Node:
        """Cast and broadcast `value` to the type of `target`, as `copy_` does."""
        return self.g.broadcast(self.g.cast(value, target.dtype), target.shape)

    def _named_values(self) -> dict[str, Alias]:
        """Map the name of each submodule's output to its node, where that is a tensor that kernels hold.

        A permuted argument is named too, so that a recording has it as the model saw it.
        """
        named = {}
        permuted = {self.roles.names[node]: node for node in self.roles.orders}
        for name, node in (permuted | module_outputs(self.module.graph.nodes)).items():
            value = self.values.get(node)
            if is_tensor(value):
                named[name] = Alias.of(value)
        return named

    def _signature(self, output_orders: Sequence[tuple[int, ...]]) -> Signature:
        """Build the program's signature, with the shape guards from tracing, from lowerings and from views' bounds."""
        guards = (
            *traced_guards(self.symbols, self.guards.items()),
            *(non_negative_guard(size, message) for size, message in self.g.shape_guards.items()),
            *bounds_guards(self.g.nodes),
        )
        read_by_storage = self.translator.storages.inputs_read
        arguments = tuple(
            replace(x, shows_layout=x.name in read_by_storage, row_major=x.name in self.roles.row_major)
            for x in self.arguments
        )
        derived = tuple((symbol, formula) for formula, symbol in self.symbols.derived.items())
        return Signature(arguments=arguments, output_orders=tuple(output_orders), derived=derived, guards=guards)


def _unused_results(node: fx.Node) -> set[int]:
    """Find the positions of a call's results that nothing reads. The first result always counts as read."""
    result = node.meta.get("val")
    if not isinstance(result, list | tuple) or any(user.target is not operator.getitem for user in node.users):
        return set()
    used = {user.args[1] for user in node.users if user.users}
    return set(range(1, len(result))) - used
