"""The one list of passes, and the loop that runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tensorglass.compiler import debug
from tensorglass.compiler.job import Job
from tensorglass.compiler.precision import apply_precision
from tensorglass.frontends.imported import ImportedModel
from tensorglass.ir.blocks import BLOCK
from tensorglass.ir.graph import Graph
from tensorglass.ir.verifier import verify
from tensorglass.passes.attention import fuse_attention
from tensorglass.passes.cleanup import drop_dead_nodes, merge_common_subexpressions, track_values
from tensorglass.passes.clusters import cluster_native_nodes
from tensorglass.passes.convolutions import simplify_convolutions
from tensorglass.passes.dead_rows import drop_dead_rows
from tensorglass.passes.encoded_weights import decode_after_gathering, put_weights_on_the_right
from tensorglass.passes.experts import keep_routers_in_float32
from tensorglass.passes.key_splitting import split_keys
from tensorglass.passes.layouts import choose_layouts
from tensorglass.passes.long_reductions import split_long_reductions
from tensorglass.passes.memory_order import follow_memory_order
from tensorglass.passes.narrowing import narrow_weights
from tensorglass.passes.normalizations import expand_normalizations
from tensorglass.passes.one_hot import look_up_one_hot_rows
from tensorglass.passes.patterns import recognise_patterns
from tensorglass.passes.precision import narrow_activations, quantize_in_blocks
from tensorglass.passes.projections import merge_projections
from tensorglass.passes.quantization import fuse_quantization
from tensorglass.passes.sampling import expand_sampling
from tensorglass.passes.scatters import scatter_into_outputs
from tensorglass.passes.sharding import shard_weights
from tensorglass.passes.simplify import simplify
from tensorglass.passes.winograd import forbid_winograd
from tensorglass.weights.sources import ShardedWeights

# Tests set this, so that a broken graph is blamed on the pass that broke it.
verify_each_pass = False


@dataclass(frozen=True)
class Pass:
    """A function from a graph to a graph, which runs only `when` that is true."""

    run: Callable[[Graph], Graph]
    when: bool = True

    @property
    def name(self) -> str:
        return (self.run.func if isinstance(self.run, partial) else self.run).__name__


# The graph at this point is the one that an engine file stores, the cache's key digests and the debugger recomputes
# values from. The passes before it apply the user's choices, and those after it may be run again for another machine.
CHECKPOINT = Pass(lambda graph: graph)


def passes(model: ImportedModel, job: Job, weights: ShardedWeights) -> list[Pass]:
    """List every pass in order. The one that cuts the model's weights records the parts in `weights`."""
    options = job.options
    is_float32 = options.precision == "float32"
    # A shard's edge must not fall inside a block of weights that share a scale.
    granule = BLOCK if options.precision in ("int8", "int4") else 1
    return [
        Pass(partial(fuse_quantization, weights=weights)),
        Pass(partial(recognise_patterns, constant_value=model.constant_value), when=model.is_decomposed),
        Pass(
            partial(shard_weights, shards=weights.shards, rank=job.shard, ranks=job.shards, granule=granule),
            when=job.shards > 1,
        ),
        Pass(partial(narrow_weights, weights=weights, tables_only=not is_float32), when=job.is_language_model),
        Pass(forbid_winograd, when=not options.winograd),
        Pass(partial(apply_precision, options=options, is_whole_model=job.is_whole_model), when=not is_float32),
        Pass(
            partial(quantize_in_blocks, head=job.head, only_head=job.has_channel_scales),
            when=job.is_language_model and not is_float32,
        ),
        Pass(keep_routers_in_float32, when=job.is_language_model and not is_float32),
        Pass(narrow_activations, when=job.is_language_model and options.precision == "int4"),
        CHECKPOINT,
        Pass(track_values),
        Pass(expand_sampling, when=not job.backend.has_image_kernels),
        Pass(decode_after_gathering),
        Pass(put_weights_on_the_right),
        Pass(fuse_attention),
        Pass(drop_dead_nodes),
        Pass(simplify),
        Pass(scatter_into_outputs),
        Pass(drop_dead_rows),  # Precedes merging, which would tie the queries to the keys and values.
        Pass(drop_dead_nodes),
        Pass(look_up_one_hot_rows),
        Pass(partial(choose_layouts, allows_planar=job.backend.has_image_kernels)),
        Pass(simplify_convolutions),  # Follows the layouts, which bring padding next to its convolution.
        Pass(merge_common_subexpressions),  # Lets the projections of one tensor be recognised as siblings.
        Pass(drop_dead_nodes),
        Pass(merge_projections),
        Pass(split_keys),
        *map(Pass, job.backend.passes()),  # These follow merging, so that Q, K and V are one matmul.
        Pass(follow_memory_order, when=job.backend.uses_thread_pool),
        Pass(expand_normalizations),
        Pass(split_long_reductions, when=job.backend.uses_thread_pool),  # Follows expanding, so that norms are split.
        Pass(cluster_native_nodes),  # Comes last, since other passes don't keep an order.
    ]


def split_at_checkpoint(listed: list[Pass]) -> tuple[list[Pass], list[Pass]]:
    position = listed.index(CHECKPOINT)
    return listed[:position], listed[position + 1 :]


def run_passes(graph: Graph, listed: Sequence[Pass]) -> Graph:
    """Run passes in turn. After each, the graph is verified under test and printed under `TENSORGLASS_DEBUG`."""
    for each in listed:
        if each.when:
            before = graph
            graph = each.run(graph)
            check(graph, blame=each.name)
            debug.show_graph(f"after {each.name}", graph, before)
    return graph


def check(graph: Graph, blame: str) -> None:
    """Verify a graph if `verify_each_pass` is set."""
    if verify_each_pass:
        verify(graph, blame)
