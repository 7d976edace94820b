"""The compiler, from a frontend's graph to programs."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

from tensorglass.backends.cpu.builder.machine import assembly
from tensorglass.backends.cpu.codegen import helper_module, kernel_module
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.backends.cuda.library_pass import use_libraries
from tensorglass.compiler import debug
from tensorglass.compiler.cache import format_key, shared_cache
from tensorglass.compiler.keys import explain_miss, program_key
from tensorglass.compiler.program_builder import build_program, place_in_block
from tensorglass.compiler.targets import AnyTarget, host_of
from tensorglass.compiler.tuning import tuned
from tensorglass.errors import UnsupportedOperator
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.graph import Alias, Graph
from tensorglass.ir.operators import Full, HostCall, Iota, State, ViewOp
from tensorglass.ir.verifier import verify
from tensorglass.options import Options
from tensorglass.passes.cleanup import drop_dead_nodes, merge_common_subexpressions
from tensorglass.passes.clusters import cluster_native_nodes
from tensorglass.passes.constants import Folded, fold_constants
from tensorglass.passes.convolutions import simplify_convolutions
from tensorglass.passes.layouts import choose_layouts
from tensorglass.passes.normalizations import expand_normalizations
from tensorglass.passes.packing import pack_weights
from tensorglass.passes.projections import merge_projections
from tensorglass.passes.simplify import simplify
from tensorglass.passes.winograd import use_winograd
from tensorglass.program.encoding import reflected
from tensorglass.program.program import CompiledPrograms
from tensorglass.program.schema import CODE
from tensorglass.program.signature import Signature
from tensorglass.schedule.scheduler import schedule

logger = logging.getLogger("tensorglass")
Pass = Callable[[Graph], Graph]

# Tests set this, so that a broken graph is blamed on the pass that broke it.
verify_each_pass = False


def passes(target: AnyTarget) -> tuple[Pass, ...]:
    products: tuple[Pass, ...] = (use_libraries,)
    if isinstance(target, CpuTarget):
        isa = target.isa
        pack = functools.partial(
            pack_weights, panel_width=lambda n: isa.tile_for(n).width, operand_type=target.operand_type
        )
        products = use_winograd, functools.update_wrapper(pack, pack_weights)
    return (
        drop_dead_nodes,
        simplify,
        choose_layouts,
        simplify_convolutions,  # Follows the layouts, which bring padding next to its convolution.
        merge_common_subexpressions,  # Lets the projections of one tensor be recognised as siblings.
        drop_dead_nodes,
        merge_projections,
        *products,  # Follow merging, so that Q, K and V are one product.
        expand_normalizations,
        cluster_native_nodes,  # Comes last, since other passes don't keep an order.
    )


def compile_cached(
    model: str, graph: Graph, signature: Signature, target: AnyTarget, options: Options
) -> CompiledPrograms:
    if options.strict:
        _refuse_fallbacks(graph)
    threads = options.thread_count()
    if debug.level():  # What it shows is made along the way.
        return compile_graph(graph, target, options)
    cache, key, missed = shared_cache(), program_key(model, graph, signature, target, options, threads), False

    def make() -> CompiledPrograms:
        nonlocal missed
        missed = True
        if logger.isEnabledFor(logging.INFO):
            logger.info(
                "Compiling %s, since %s. Key: %s", model, explain_miss(key, cache.relatives(key)), format_key(key)
            )
        return compile_graph(graph, target, options)

    compiled = cache.get(key, [reflected(CompiledPrograms), *(reflected(kind.cls) for kind in CODE)], make)
    if not missed:
        logger.info("Found %s in the cache. Key: %s", model, format_key(key))
    return compiled


@tracing.span(Kind.COMPILE, "passes")
def optimize(graph: Graph, target: AnyTarget) -> Folded:
    """Every node is followed through the passes under its number, so that any value can be found or recomputed."""
    verify(graph, blame="tracing")
    debug.show_graph("as traced", graph)
    followed = ((n, x) for n, x in enumerate(graph.nodes) if not isinstance(x.op, ViewOp | Full | Iota | HostCall))
    graph = replace(graph, names={str(n): Alias.of(node) for n, node in followed})
    for rewrite in passes(target):
        before, graph = graph, rewrite(graph)
        if verify_each_pass:
            verify(graph, blame=rewrite.__name__)
        debug.show_graph(f"after {rewrite.__name__}", graph, before)
    folded = fold_constants(graph)
    for name, part in (("that prepares the weights", folded.prepare), ("that each call runs", folded.main)):
        verify(part, blame="fold_constants" if verify_each_pass else "the passes")
        debug.show_graph(name, part)

    return folded


def assembly_of(graph: Graph, target: CpuTarget) -> dict[str, str]:
    """Of each kernel and helper, by symbol. A kernel's symbol is a digest of its IR, so equal ones are equal code."""
    launches, texts = schedule(optimize(graph, target).main).launches, {}
    for kernel, dtypes in dict.fromkeys((x.kernel, tuple(n.dtype for n in x.buffers)) for x in launches if x.kernel):
        module, symbol, *_ = kernel_module(kernel, dtypes, target)
        texts[symbol] = assembly(module)
        texts |= {x.symbol: assembly(helper_module(x, target)) for x in module.helpers if x.symbol not in texts}
    return texts


def compile_graph(graph: Graph, target: AnyTarget, options: Options) -> CompiledPrograms:
    """The arena is planned for the example's sizes and for the options' threads, and serves any others."""
    folded, threads = optimize(graph, target), options.thread_count()
    weights, weight_bytes = place_in_block(folded.prepared)
    state, state_bytes = place_in_block([node for node in folded.main.nodes if isinstance(node.op, State)])
    prepare = build_program(schedule(folded.prepare), host_of(target), {}, threads)
    assemble_main = functools.partial(build_program, target=target, offsets=weights | state, threads=threads)
    steps = schedule(folded.main)
    if (
        options.tune and isinstance(target, CpuTarget) and target == target.as_built()
    ):  # Times on this machine say nothing of another.
        steps = tuned(steps, target, threads, options.deterministic, assemble_main)
    main = assemble_main(steps)
    debug.show_program(main, graph)
    return CompiledPrograms(main, prepare, tuple(weights.values()), weight_bytes, state_bytes)


def _refuse_fallbacks(graph: Graph) -> None:
    needed = graph.needed_by(graph.results())
    lines = [f"  {n.sources[0]}: {n.op.reason}" for n in needed if isinstance(n.op, HostCall) and n.op.reason]
    if lines:
        shown = lines[:20] + [f"  and {len(lines) - 20} more"] * (len(lines) > 20)
        advice = "Compile without strict=True to let PyTorch run them between the native steps."
        raise UnsupportedOperator("\n".join(["These operators have no native code:", *shown, advice]))
