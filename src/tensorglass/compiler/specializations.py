"""Compiles an ONNX model on demand, for the shapes and values that its shape arithmetic depends on."""

import contextlib
import copy
import logging
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorglass.compiler.attempts import Attempts
from tensorglass.compiler.driver import compile_model
from tensorglass.compiler.examples import Shapes, first_example
from tensorglass.compiler.job import Job
from tensorglass.engine.instance import Instance, Watch
from tensorglass.engine.sharing import SharingInstance
from tensorglass.errors import CaptureError, InputError, UnsupportedOperator
from tensorglass.frontends.imported import ImportedModel
from tensorglass.frontends.onnx.functions import missing_operations
from tensorglass.frontends.onnx.importer import import_model
from tensorglass.frontends.onnx.inputs import GUESSES, arguments_for, guessed_shapes, input_dtype
from tensorglass.frontends.onnx.lowering import Example, NeedsExample
from tensorglass.frontends.onnx.model import DeclaredInput, OnnxModel
from tensorglass.frontends.onnx.refusals import has_branches, refuse_unsupported
from tensorglass.frontends.onnx.values import Array, NeedsValue
from tensorglass.memory.views import view
from tensorglass.program.container import Section
from tensorglass.program.onnx_source import OnnxSource
from tensorglass.program.signature import Signature
from tensorglass.runtime.checks import LateGuardFailed
from tensorglass.runtime.lending import CallerMemory
from tensorglass.runtime.tensors import TensorAdapter
from tensorglass.system.garbage import without_full_collections
from tensorglass.system.locks import Lock
from tensorglass.system.pages import return_free_heap
from tensorglass.weights.shared import WeightStore

# They share their weights, but each has its own code and arenas.
MAX_SPECIALIZATIONS = 16

logger = logging.getLogger("tensorglass")


class OnnxSpecializations:
    """An ONNX model's instances. A call that breaks what each of them assumed compiles another.

    `first` is an instance that was compiled earlier, and holds the weights that `model` lacks. With `reuses_examples`,
    a specialization is tuned to the shapes that the cache has it for, and not to those of the call that needs it.
    """

    def __init__(
        self, model: OnnxModel, job: Job, first: Instance | None = None, reuses_examples: bool = False
    ) -> None:
        self._reuses_examples = reuses_examples
        self._model = model
        self._job = job
        self._instances: list[Instance] = []  # The most recently used first.
        self._weights: ChainMap[str, Any] = ChainMap(model.weights)
        self._is_surveyed = first is not None
        if any(missing_operations(model)) or has_branches(model):
            self._survey()
        with self._listing_all_refusals():
            self._dtypes = [*map(input_dtype, model.inputs)]
        self.model = model.name
        self.is_compiled = False
        self._waiting_for = "it was saved before its first call"
        self._store = WeightStore()
        self._lock = Lock()
        if first:
            self._adopt(first)

    @property
    def current(self) -> Instance:
        if not self._instances:
            raise InputError(
                f"'{self._model.name}' is not compiled yet, since {self._waiting_for}. "
                "It needs an example of its inputs: a first call, tg.compile's args, or the command's --example."
            )
        return self._instances[0]

    def guess(self) -> None:
        """Compile for every size at once, if that can be done without an example. Otherwise the first call compiles."""
        inputs = self._model.inputs
        self._waiting_for = "an input's rank is not declared"
        for guess in GUESSES if all(x.shape is not None for x in inputs) else ():
            try:
                self._compile(guessed_shapes(inputs, guess), Example(has_guessed_shapes=True))
                return
            except NeedsValue as need:
                self._waiting_for = f"the value of '{need}' decides a shape"
                break
            except NeedsExample:
                self._waiting_for = "its shape arithmetic needs real sizes"
                break
            except CaptureError as error:
                is_static = all(isinstance(dim, int) for x in inputs for dim in x.shape or ())
                if is_static or isinstance(error.__cause__, TypeError | KeyError | AttributeError | NameError):
                    raise
                self._waiting_for = f"guessed sizes don't suit it ({str(error).rstrip('.')})"
        self._survey()
        logger.info("'%s' will be compiled on its first call, since %s.", self._model.name, self._waiting_for)

    def with_inputs(self, inputs: tuple[DeclaredInput, ...]) -> "OnnxSpecializations":
        """Give the specializations of this model with other declarations of its inputs, over the same weights."""
        other = copy.copy(self)
        other._model = replace(self._model, inputs=inputs)
        other._dtypes = [*map(input_dtype, inputs)]
        other._instances = []
        other.is_compiled = False
        other._waiting_for = "it has not been called with these inputs"
        return other

    def run(
        self,
        tensors: TensorAdapter,
        arguments: Sequence[Any],
        threads: int,
        lent: CallerMemory | None = None,
        watch: Watch | None = None,
    ) -> list[Any]:
        """Run a call. If a size that its data gives breaks a guard, it starts again on another specialization."""
        attempts = Attempts()
        instance = next(iter(self._instances), None)
        is_found = False
        while True:
            try:
                if instance:
                    return instance.run(tensors, arguments, threads, lent, watch)
            except LateGuardFailed as failure:
                assert instance is not None
                if not attempts.learn_from(instance, failure):
                    raise
            except InputError:  # If the arguments really are wrong, that is raised again.
                if is_found:
                    raise
            arrays = self._arrays(tensors, arguments)
            instance = self._find([x.shape for x in arrays], arrays, attempts)
            is_found = True

    def for_arguments(self, tensors: TensorAdapter, arguments: Sequence[Any]) -> Instance:
        arrays = self._arrays(tensors, arguments)
        return self._find([x.shape for x in arrays], arrays, Attempts())

    def _arrays(self, tensors: TensorAdapter, arguments: Sequence[Any]) -> list[Array]:
        arrays = []
        for declared, dtype, x in zip(self._model.inputs, self._dtypes, arguments, strict=True):
            tensors.validate(x, declared.name, dtype, written=False)
            arrays.append(view(tensors.conform(x, dtype)).numpy())
        return arrays

    def for_shapes(self, shapes: Shapes) -> Instance:
        try:
            return self._find(shapes, None, Attempts())
        except NeedsValue as need:
            raise InputError(f"The value of '{need}' decides a shape, so call the engine with it first.") from None

    def sections_beside(self, instance: Instance | None) -> dict[str, Section]:
        with self._lock.held:
            others = self._model.weight_names.difference(instance.weights if instance else ())
            unpacked = {name: self._weights[name] for name in sorted(others)}
        options = self._job.options
        settings = {"keep_float32": tuple(options.keep_float32), "winograd": options.winograd, "seed": options.seed}
        return OnnxSource(self._model.skeleton, unpacked, settings).sections()

    def skeleton(self) -> bytes:
        return self._model.skeleton

    def release(self) -> None:
        for instance in self._instances:
            instance.release()

    def __str__(self) -> str:
        return str(self._instances[0]) if self._instances else "compiled on its first call"

    def _survey(self) -> None:
        """Refuse now whatever a later call's import would. It takes as long as an import, so it is done only once."""
        if not self._is_surveyed:
            self._is_surveyed = True
            refuse_unsupported(self._model, self._weights, self._job.backend.has_control)

    @contextlib.contextmanager
    def _listing_all_refusals(self) -> Iterator[None]:
        """Turn the block's first refusal into a list of all that the model has."""
        try:
            yield
        except UnsupportedOperator:
            self._survey()
            raise

    def _find(self, shapes: Shapes, values: Sequence[Array] | None, attempts: Attempts) -> Instance:
        """Give an instance that serves these shapes and values and has not failed on them, or compile one."""
        Signature(arguments_for(self._model.inputs, shapes), ()).sizes_for(shapes)  # Against what the model declares.
        with self._lock.held:
            reasons = [
                f"Its data gives the sizes {attempts.late_sizes | attempts.loop_sizes}."
                if x in attempts.failed
                else x.runner.signature.why_unfit(shapes, values)
                for x in self._instances
            ]
            if None in reasons:
                return self._put_first(self._instances[reasons.index(None)])
            if reasons:
                logger.info("Compiling '%s' for another case. %s", self._model.name, reasons[0])
            names = (x.name for x in self._model.inputs)
            named = None if values is None else dict(zip(names, values, strict=True))
            try:
                attempts.compiled = self._compile(shapes, Example(named, attempts.late_sizes, attempts.loop_sizes))
                return attempts.compiled
            except CaptureError as error:
                listed = ", ".join(
                    f"'{x.name}' {list(shape)}" for x, shape in zip(self._model.inputs, shapes, strict=True)
                )
                raise InputError(f"The model can't take the inputs {listed}. {error}") from None

    @without_full_collections()
    def _compile(self, shapes: Shapes, example: Example) -> Instance:
        """Import and compile one specialization."""
        guessing = example.has_guessed_shapes
        try:
            with self._listing_all_refusals():
                imported = self._import(shapes, example)
        except CaptureError:
            if guessing:
                raise
            # Some operators take an empty tensor only if it is known to be empty.
            imported = self._import(shapes, example, fixed=True)
        if self._reuses_examples and not (guessing or example.late_sizes or example.loop_sizes):
            imported = self._import_as_first_seen(imported.signature, shapes, example) or imported
        instance = compile_model(imported, self._job)
        del imported  # It holds the weights that are freed below.
        instance = self._adopt(instance)
        return_free_heap()
        return instance

    def _import(self, shapes: Shapes, example: Example, fixed: bool = False) -> ImportedModel:
        arguments = arguments_for(self._model.inputs, shapes, fixed)
        return import_model(self._model, self._weights, arguments, example, self._job.backend.has_control)

    def _import_as_first_seen(self, signature: Signature, shapes: Shapes, example: Example) -> ImportedModel | None:
        """Import a specialization again for its first example. None if that is this call, or does not serve it."""
        first_shapes = first_example(self._model, signature, shapes, self._job)
        if [*map(tuple, first_shapes)] == [*map(tuple, shapes)]:
            return None
        try:
            imported = self._import(first_shapes, example)
        except CaptureError:  # This call's values don't suit those shapes.
            return None
        values = None if example.values is None else list(example.values.values())
        return None if imported.signature.why_unfit(shapes, values) else imported

    def _adopt(self, alone: Instance) -> Instance:
        """Put a new instance's weights in the store, and make it the current one."""
        instance = SharingInstance(alone, self._store)
        # One sequence of random numbers runs through all the calls, whichever specialization serves them.
        if instance.generator and (drawing := next((x for x in self._instances if x.generator), None)):
            instance.share_state_with(drawing)
        unpacked = self._model.weights
        # From now on these weights are read back from where they are packed, so that they are held once.
        packed = {name for name in instance.weights if name in unpacked or name not in self._weights}
        if packed := packed & self._model.weight_names:
            self._weights.maps.append(instance.weights)  # type: ignore[arg-type]
            for name in packed:
                unpacked.pop(name, None)
        return self._put_first(instance)

    def _put_first(self, instance: Instance) -> Instance:
        """Make an instance the current one, and drop the one that was used longest ago if there are too many."""
        self._instances = [instance, *(other for other in self._instances if other is not instance)][
            :MAX_SPECIALIZATIONS
        ]
        self.is_compiled = True
        return instance
