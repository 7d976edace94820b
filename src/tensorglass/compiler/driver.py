"""The driver, through which every entry point compiles: from a frontend's model to programs that are ready to run.

job = start_job(options)             before tracing, so that a mistake in the options is found at once
instance = compile_model(model, job)
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tensorglass.backends.interface import Backend
from tensorglass.backends.selection import select_backend
from tensorglass.compiler import debug, pipeline, progress
from tensorglass.compiler.cache import format_key, shared_cache
from tensorglass.compiler.code import compile_together
from tensorglass.compiler.job import Job
from tensorglass.compiler.keys import explain_miss, program_key
from tensorglass.compiler.pipeline import Pass, run_passes
from tensorglass.compiler.program_builder import build_program, kernels_needed, place_in_block
from tensorglass.compiler.tuning import tuned
from tensorglass.engine.compiled import CompiledModel
from tensorglass.engine.instance import Instance, make_runner
from tensorglass.errors import UnsupportedOperator
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.frontends.imported import ImportedModel
from tensorglass.ir.control import Control
from tensorglass.ir.graph import Graph
from tensorglass.ir.operators import HostCall, State
from tensorglass.ir.verifier import verify
from tensorglass.options import Options
from tensorglass.passes.constants import Folded, fold_constants
from tensorglass.passes.weight_parts import split_into_parts
from tensorglass.program.encoding import reflected
from tensorglass.program.program import CompiledPrograms, Program
from tensorglass.program.schema import CODE
from tensorglass.program.signature import Signature
from tensorglass.runtime.native.weights import Allocator
from tensorglass.schedule.scheduler import Schedule, schedule
from tensorglass.system.pages import Pages, return_free_heap
from tensorglass.tables import first_lines
from tensorglass.weights.sources import ShardedWeights, Weights

logger = logging.getLogger("tensorglass")

_CACHED_TYPES = [reflected(cls) for cls in (CompiledPrograms, *(kind.cls for kind in CODE))]


def start_job(
    options: Options, gpu: int | None = None, is_whole_model: bool = True, is_language_model: bool = False
) -> Job:
    """Select the backend for a model whose tensors are on `gpu`, or on the CPU. The flags are `Job`'s."""
    return Job(options, select_backend(options, gpu, is_language_model), is_whole_model, is_language_model)


def compile_model(model: ImportedModel, job: Job, allocate: Allocator = Pages) -> Instance:
    """Compile a model, and give it a snapshot of its weights in a block from `allocate`."""
    compiled, weights = compile_without_weights(model, job)
    instance = compiled.instantiate(weights, partial(progress.report, "Packing the weights"), allocate)
    return_free_heap()
    return instance


def compile_without_weights(model: ImportedModel, job: Job) -> tuple[CompiledModel, Weights]:
    """Compile a model. Also gives the weights that its programs expect, since a pass may cut them."""
    weights = ShardedWeights(model.weights)
    early, _ = pipeline.split_at_checkpoint(pipeline.passes(model, job, weights))
    pipeline.check(model.graph, blame="tracing")
    debug.show_graph("as traced", model.graph)
    graph = model.graph if model.is_from_checkpoint else run_passes(model.graph, early)
    job = replace(job, backend=job.backend.for_graph(graph, job.options, job.is_whole_model))
    _, late = pipeline.split_at_checkpoint(pipeline.passes(model, job, weights))
    signature = _with_shapes_of(graph, model.signature)
    if not job.backend.has_control:
        _refuse_control(graph, job.backend)
    if job.options.strict:
        _refuse_fallbacks(graph)

    programs = _cached(model.name, graph, signature, job, lambda: generate_programs(graph, late, job))
    runner = make_runner(job.backend, model.name, programs.main, signature, model.host, job.options)
    return CompiledModel(graph, programs, runner, job.backend, job.options), weights


def generate_programs(graph: Graph, passes: Sequence[Pass], job: Job) -> CompiledPrograms:
    """Take a graph from the checkpoint to code: optimize it, schedule it, generate its kernels and plan its memory.

    The arena is planned for the example's sizes and for the options' threads, and serves any others.
    """
    threads = job.options.thread_count()
    folded = _optimize(graph, passes, job.backend)
    weights, weight_bytes = place_in_block(folded.prepared)
    state, state_bytes = place_in_block([node for node in folded.main.nodes if isinstance(node.op, State)])
    split = split_into_parts(folded.prepare, list(weights.values()))
    pipeline.check(split.graph, blame="split_into_parts")
    preparing_steps = schedule(split.graph)
    steps = schedule(folded.main)
    kernels = kernels_needed(preparing_steps, job.backend.host, runs_once=True)
    if job.backend.emits_object_files:
        kernels += kernels_needed(steps, job.backend)
    compile_together(kernels, threads)
    prepare = build_program(preparing_steps, job.backend.host, {}, threads, runs_once=True)

    def build_main(steps: Schedule) -> Program:
        return build_program(steps, job.backend, weights | state, threads)

    if job.options.tune:
        steps = tuned(steps, job, build_main)
    main = build_main(steps)
    debug.show_program(main, graph)
    return CompiledPrograms(main, prepare, split.inputs, split.offsets, weight_bytes, state_bytes)


def program_for(instance: Instance, backend: Backend) -> Program:
    """Compile an instance's graph for another backend that packs weights in the same way."""
    graph, passes, job = _resume(instance, backend)
    signature = instance.runner.signature
    return _cached(instance.model, graph, signature, job, lambda: generate_programs(graph, passes, job)).main


def schedule_of(instance: Instance) -> Schedule:
    """Schedule an instance's graph again, as it is before any tuning."""
    graph, passes, _ = _resume(instance, instance.backend)
    return schedule(_optimize(graph, passes, instance.backend).main)


def _resume(instance: Instance, backend: Backend) -> tuple[Graph, list[Pass], Job]:
    """Give an instance's graph, the passes that follow the checkpoint, and their job."""
    model = ImportedModel(instance.model, instance.traced(), instance.runner.signature, {}, is_from_checkpoint=True)
    # Tuning runs the code, and this backend's may be for another machine.
    job = Job(replace(instance.options, tune=False), backend)
    _, late = pipeline.split_at_checkpoint(pipeline.passes(model, job, ShardedWeights({})))
    return model.graph, late, job


@tracing.span(Kind.COMPILE, "passes")
def _optimize(graph: Graph, passes: Sequence[Pass], backend: Backend) -> Folded:
    """Run the passes, and split off what depends only on the weights. Both ends are always verified."""
    verify(graph, blame="tracing")
    folded = fold_constants(run_passes(graph, passes), backend.keeps_encodings)
    for name, part in (("that prepares the weights", folded.prepare), ("that each call runs", folded.main)):
        verify(part, blame="fold_constants" if pipeline.verify_each_pass else "the passes")
        debug.show_graph(name, part)
    return folded


def _cached(
    model: str, graph: Graph, signature: Signature, job: Job, generate: Callable[[], CompiledPrograms]
) -> CompiledPrograms:
    """Find a graph's programs in the cache, or else generate them. The log says which, and why."""
    if debug.level():  # What it shows is made along the way.
        return generate()
    cache = shared_cache()
    key = program_key(model, graph, signature, job)
    is_hit = True

    def on_miss() -> CompiledPrograms:
        nonlocal is_hit
        is_hit = False
        if logger.isEnabledFor(logging.INFO):
            reason = explain_miss(key, cache.relatives(key))
            logger.info("Compiling %s, since %s. Key: %s", model, reason, format_key(key))
        return generate()

    programs = cache.get(key, _CACHED_TYPES, on_miss)
    if is_hit:
        logger.info("Found %s in the cache. Key: %s", model, format_key(key))
    return programs


def _with_shapes_of(graph: Graph, signature: Signature) -> Signature:
    """Give the signature's tensors the shapes of the graph's inputs, which sharding may have cut."""
    inputs = iter(graph.inputs)
    arguments = [replace(x, shape=next(inputs).shape) if x.dtype else x for x in signature.arguments]
    return replace(signature, arguments=tuple(arguments))


def _refuse_control(graph: Graph, backend: Backend) -> None:
    """Raise `UnsupportedOperator` if a graph that was imported for another target has a loop or a late size."""
    sources = [node.sources[0] for node in graph.needed_by(graph.results()) if isinstance(node.op, Control)]
    if sources:
        listed = ", ".join(map(str, dict.fromkeys(sources)))
        raise UnsupportedOperator(f"{backend.name} runs no loops and no sizes that depend on the data: {listed}.")


def _refuse_fallbacks(graph: Graph) -> None:
    needed = graph.needed_by(graph.results())
    lines = [f"{x.sources[0]}: {x.op.reason}" for x in needed if isinstance(x.op, HostCall) and x.op.reason]
    if lines:
        raise UnsupportedOperator(
            f"These operators have no native code:\n{first_lines(lines)}\n"
            "Compile without strict=True to let PyTorch run them between the native steps."
        )
