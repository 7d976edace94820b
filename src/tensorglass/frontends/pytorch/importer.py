"""From a functional ATen graph to ours. What can't be translated becomes a call to the host."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from tensorglass.errors import CaptureError
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.frontends.imported import ImportedModel
from tensorglass.frontends.pytorch.lowerings import Lowering
from tensorglass.frontends.pytorch.lowerings.shapes import window_index
from tensorglass.frontends.pytorch.policy import Policy
from tensorglass.frontends.pytorch.repairs import is_mistaken_bound, unfolded_base
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.frontends.pytorch.shape_guards import traced_guards
from tensorglass.frontends.pytorch.sources import module_outputs, operator_name, source_of
from tensorglass.frontends.pytorch.storages import READERS
from tensorglass.frontends.pytorch.symbols import Symbols
from tensorglass.frontends.pytorch.translator import Translator
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.shape_guards import bounds_guards, non_negative_guard
from tensorglass.ir.graph import Alias, Graph, Node, Source
from tensorglass.ir.operators import Adopt, Choice, HostCall, Input, Scatter, State, Weight
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType
from tensorglass.program.formulas import Computed
from tensorglass.program.signature import Argument, Signature
from tensorglass.runtime.pytorch.collectives import WAITS, library_call
from tensorglass.runtime.pytorch.host import CallArgument, HostFunction, HostOperand, TorchHost
from tensorglass.runtime.pytorch.weights import TorchWeights

aten = torch.ops.aten

# Tracing has already checked these.
_SETTLED = ("aten._assert_tensor_metadata", "aten.sym_constrain_range", "aten.sym_constrain_range_for_size")


@dataclass(frozen=True, kw_only=True)
class ImportedTorchModel(ImportedModel):
    """A model from PyTorch, whose weights are still its own tensors."""

    weights: TorchWeights
    host: TorchHost
    # Copies of the weights that only the host can hold, such as complex ones.
    foreign: dict[str, Tensor]


@tracing.span(Kind.COMPILE, "import the graph")
def import_graph(name: str, module: fx.GraphModule, roles: Roles, policy: Policy) -> ImportedTorchModel:
    """Translate a functional ATen graph. `name` is what reports, profiles and the cache call the model."""
    return _Importer(module, roles, policy).run(name)


def _same(value: Any) -> Any:
    return value


class _Importer:
    def __init__(self, module: fx.GraphModule, roles: Roles, policy: Policy) -> None:
        self.module, self.roles, self.policy = module, roles, policy
        fakes = [node.meta.get("val") for node in module.graph.nodes]
        device = "cuda" if any(getattr(fake, "is_cuda", False) for fake in fakes) else "cpu"
        self.g, self.symbols, self.host = Lowering(), Symbols(roles.minimums, device), TorchHost()
        modes = [fake.fake_mode for fake in fakes if hasattr(fake, "fake_mode")]
        self.translator = Translator(self.g, self.symbols, modes[-1] if modes else None)
        self.values: dict[fx.Node, Any] = {}
        self.arguments: list[Argument] = []
        self.leaves: dict[str, Node] = {}
        self.tensors: dict[str, Tensor] = {}
        self.foreign: dict[str, Tensor] = {}
        self.finished: set[fx.Node] = set()  # The collectives that need no waiting for.
        self.assumed = dict(roles.assumed)

    def run(self, model: str) -> ImportedTorchModel:
        g, nodes = self.g, list(self.module.graph.nodes)
        for node in self.roles.arguments:
            name, fake = self.roles.names[node], node.meta.get("val")
            for axis, size in enumerate(fake.shape if isinstance(fake, Tensor) and not fake.is_nested else [fake]):
                self.symbols.declare(size, name + f".shape[{axis}]" * isinstance(fake, Tensor))
        self.values |= self.roles.fixed
        self.values |= {node: self._argument(node) for node in self.roles.arguments}
        used = [node for node in self.roles.weights if node.users or node in self.roles.updates]
        self.values |= {node: self._weight(self.roles.names[node], self.roles.weights[node]) for node in used}
        self._walk(self.module)
        g.sources = (Source("output"),)
        outputs, orders = zip(*map(self._output, self.roles.outputs), strict=True) if self.roles.outputs else ((), ())
        updates = {}
        for target, value in self.roles.updates.items():
            leaf = self.values[target]
            if not (_is_tensor(leaf) and _is_tensor(self.values[value])):
                raise CaptureError(
                    f"The model changes '{self.roles.names[target]}' in place, and no kernel can hold that tensor."
                )
            updates[leaf] = g.broadcast(g.cast(self.values[value], leaf.dtype), leaf.shape)
        named = ((name, self.values[node]) for name, node in module_outputs(nodes).items() if node in self.values)
        graph = Graph(
            g.nodes,
            [node for node in g.nodes if isinstance(node.op, Input)],
            list(outputs),
            updates,
            {name: Alias.of(value) for name, value in named if _is_tensor(value)},
            {name: Alias.of(node) for name, node in self.leaves.items() if isinstance(node.op, Weight)},
        )
        weights = TorchWeights(dict(self.tensors))
        self.tensors.clear()  # Cycles keep the importer alive for a while, and it must not keep the model's weights.
        signature = self._signature(orders)
        return ImportedTorchModel(model, graph, signature, weights=weights, host=self.host, foreign=self.foreign)

    def _walk(self, module: fx.GraphModule, prefix: str = "") -> None:
        for node in module.graph.nodes:
            if node.op == "get_attr":
                value = operator.attrgetter(str(node.target))(module)
                self.values[node] = (
                    self._weight(f"{prefix}{node.target}", value) if isinstance(value, Tensor) else value
                )
            elif node.op == "call_function":
                self.g.sources = (source_of(node),)
                self.values[node] = self._call(node)
            if _is_tensor(value := self.values.get(node)) and isinstance(fake := node.meta.get("val"), Tensor):
                self.translator.storages.note(fake, value)

    def _signature(self, orders: Sequence[tuple[int, ...]]) -> Signature:
        conditions = (
            *traced_guards(self.symbols, self.assumed.items()),
            *(non_negative_guard(*requirement) for requirement in self.g.shape_guards.items()),
            *bounds_guards(self.g.nodes),
        )
        read = self.translator.storages.inputs_read
        arguments = tuple(
            replace(x, shows_layout=x.name in read, row_major=x.name in self.roles.row_major) for x in self.arguments
        )
        derived = tuple((symbol, formula) for formula, symbol in self.symbols.derived.items())
        return Signature(arguments, tuple(orders), derived, conditions)

    def _argument(self, node: fx.Node) -> Any:
        name, fake = self.roles.names[node], node.meta.get("val")
        self.g.sources = (Source("input"),)
        argument = Argument(name)
        try:
            if isinstance(fake, torch.SymInt):
                self.arguments.append(Argument(name, (size := self.symbols.size(fake),)))
                return size
            if isinstance(fake, Tensor) and not fake.is_nested:
                shape = tuple(map(self.symbols.size, fake.shape))
                argument = Argument(name, shape, foreign_dtype=str(fake.dtype).removeprefix("torch."))
                kind = self.symbols.type(fake)
                self.arguments.append(Argument(name, shape, kind.dtype))
                return self.g.add(Input(name, kind))
        except Unsupported:
            pass
        self.arguments.append(argument)
        return self._host_call(_same, [CallArgument(len(self.arguments) - 1)], {})

    def _weight(self, name: str, tensor: Tensor) -> Node:
        """Tied weights come with the same name, and become one node."""
        self.g.sources = (Source("weight", name.rpartition(".")[0]),)
        if name not in self.leaves:
            try:
                kind = self.symbols.type(tensor)
            except Unsupported:
                self.foreign[name] = tensor.detach().clone()
                return self._host_call(torch.clone, [self.foreign[name]], {})  # An output may be a view of it.
            updated = any(self.roles.names[target] == name for target in self.roles.updates)
            self.leaves[name], self.tensors[name] = self.g.add((State if updated else Weight)(name, kind)), tensor
        return self.leaves[name]

    def _call(self, node: fx.Node) -> Any:
        target, fake = node.target, node.meta.get("val")
        values = map_arg((node.args, node.kwargs), self.values.__getitem__)
        args: Any = values[0]
        if operator_name(target) in _SETTLED or is_mistaken_bound(node):
            return None
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if target is aten.copy_.default and node.args[0] in self.roles.updates and _is_tensor(args[0]):
            return self.g.broadcast(self.g.cast(args[1], args[0].dtype), args[0].shape)
        if (base := unfolded_base(node)) and _is_tensor(table := self.values[base]) and _is_tensor(args[0]):
            index = window_index(args[0].shape, args[2], args[4])
            return self.g.add(Scatter(index, (), wraps=False), table, self.g.cast(args[0], table.dtype))
        if operator_name(target) in WAITS and isinstance(args[0], Node):
            if node.all_input_nodes[0] in self.finished:
                self.finished.add(node)
                return args[0]
        elif (collective := library_call(operator_name(target), args)) and _is_tensor(args[0]):
            self.finished.add(node)
            return self._adopt(self.g.add(HostCall(operator_name(target), collective, "", True), args[0]), fake)
        mark, reason = len(self.g.nodes), ""
        try:
            if isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool):
                return self.symbols.number(fake)
            if type(fake) is int:
                return fake
            if target is aten._assert_scalar.default and isinstance(args[0], Computed):
                return self.assumed.update({node.all_input_nodes[0].meta["val"].node.expr: ""})
            if target is torch.ops.higher_order.cond:
                return self._choose(node, *args)
            if isinstance(target, OpOverload):
                return self._translate(node, target, values)
            if isinstance(target, torch._ops.HigherOrderOperator):
                raise Unsupported("there is no kernel for it")
        except Unsupported as refusal:
            self.translator.storages.forget(self.g.nodes[mark:])
            self.g.nodes[mark:] = [x for x in self.g.nodes[mark:] if isinstance(x.op, Weight)]
            reason = str(refusal)
        if operator_name(target).startswith(("aten.sym_", "aten._assert_scalar")):
            reason = ""  # Arithmetic on sizes is no operator of the model's.
        # Our buffers are row-major whatever the traced strides were, so a view may have to copy.
        called = aten.reshape.default if target in (aten.view.default, aten._unsafe_view.default) else target
        result = self._host_call(called, args, values[1], reason)
        # Tracing misjudges the shapes of some such operators' other results, as of `unique_consecutive`'s.
        unsure = target is operator.getitem and torch.Tag.dynamic_output_shape in getattr(
            node.all_input_nodes[0].target, "tags", ()
        )
        return result if unsure else self._adopt(result, fake)

    def _translate(self, node: fx.Node, op: OpOverload, values: Any) -> Any:
        if str(op) not in READERS:  # PyTorch can't run these for us, since our buffers don't have its strides.
            self.policy.check(op)
        for operand in node.all_input_nodes:
            if isinstance(value := self.values[operand], Node) and isinstance(value.op, HostCall):
                if isinstance(fake := operand.meta.get("val"), Tensor):
                    self.symbols.type(fake)  # Raises, with the reason why this tensor was not adopted.
                raise Unsupported("an argument is computed in Python")
        fakes, result = map_arg((node.args, node.kwargs), lambda x: x.meta.get("val")), node.meta.get("val")
        unused: set[int] = set()
        if isinstance(result, list | tuple) and all(user.target is operator.getitem for user in node.users):
            unused = set(range(1, len(result))) - {user.args[1] for user in node.users if user.users}
        return self.translator.translate(op, fakes, values, result, unused)

    def _choose(self, node: fx.Node, condition: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> list[Node]:
        g, sources, mark = self.g, self.g.sources, len(self.g.nodes)
        branches: list[list[Any]] = []
        for n, branch in enumerate((then, otherwise)):
            self.values.update(zip(branch.graph.find_nodes(op="placeholder"), operands, strict=True))
            self._walk(branch, f"{node.name}.{n}.")
            branches.append(tree_leaves(map_arg(branch.graph.output_node().args[0], self.values.__getitem__)))
        g.sources = sources
        for inner in g.nodes[mark:]:
            if isinstance(inner.op, HostCall) and inner.op.has_effects:
                raise Unsupported(f"{inner.op.name} has effects, and is in a branch")
        if not all(map(_is_tensor, (*branches[0], *branches[1]))) or any(
            x.type != y.type for x, y in zip(*branches, strict=True)
        ):
            raise Unsupported("its branches do not give tensors of the same shapes")
        if isinstance(condition, Node) and not _is_tensor(condition):
            raise Unsupported("its condition is computed in Python")
        holds = g.reshape(g.tensor(condition, DType.BOOL), ())
        return [g.add(Choice(), holds, x, y) for x, y in zip(*branches, strict=True)]

    def _host_call(self, target: Any, args: Any, kwargs: Any, reason: str = "") -> Node:
        operands: dict[Node, int] = {}

        def slot(x: Any) -> Any:
            if not isinstance(x, Node):
                return x
            return HostOperand(operands.setdefault(x.inputs[0] if isinstance(x.op, Adopt) else x, len(operands)))

        template: Any = map_aggregate((args, kwargs), slot)
        self.host.functions.append(HostFunction(target, template[0], dict(template[1])))
        if isinstance(target, OpOverload):
            has_effects = torch.Tag.nondeterministic_seeded in target.tags or not target._schema.returns
        else:
            has_effects = isinstance(target, torch._ops.HigherOrderOperator)
        return self.g.add(HostCall(operator_name(target), len(self.host.functions) - 1, reason, has_effects), *operands)

    def _adopt(self, result: Node, fake: Any) -> Node:
        try:
            return self.g.add(Adopt(self.symbols.type(fake)), result) if isinstance(fake, Tensor) else result
        except Unsupported:
            return result

    def _output(self, result: Any) -> tuple[Node, tuple[int, ...]]:
        """The output's node, and the order of its axes in memory, which is eager's so that views of it work."""
        value = self.values[result] if isinstance(result, fx.Node) else result
        if not isinstance(value, Node):
            return self._host_call(_same, [value], {}), ()
        if isinstance(value.op, HostCall):
            return value, ()
        fake, order = result.meta["val"], list(range(value.rank))
        if fake.device.type != self.symbols.device:  # Kernels hold a single number for the CPU too.
            return self._host_call(Tensor.cpu, [value], {}, "its result is to be on the CPU"), ()
        strides = [typical(self.symbols.size(stride)) for stride in fake.stride()]
        moving = [axis for axis in order if value.shape[axis] != 1 and strides[axis]]
        for place, axis in zip(moving, sorted(moving, key=lambda axis: -strides[axis]), strict=True):
            order[place] = axis
        return self.g.permute(value, order), tuple(order)


def _is_tensor(value: Any) -> TypeGuard[Node]:
    return isinstance(value, Node) and not isinstance(value.op, HostCall)
