"""Wraps a Transformers causal language model as one step over a paged KV cache and slots of recurrent state."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from tensorglass.tasks.generation.attention_swap import replacing_attention
from tensorglass.tasks.generation.cache_arrays import cache_input, is_cache_array
from tensorglass.tasks.generation.causal_lm import cache_keyword, running_modules, unsupported
from tensorglass.tasks.generation.complex_rope import ComplexAsReal
from tensorglass.tasks.generation.experts import grouping_experts
from tensorglass.tasks.generation.inline_attention import InlineAttention
from tensorglass.tasks.generation.latent_attention import attend_to_latents, keeping_latents
from tensorglass.tasks.generation.long_rope import rope_by_token
from tensorglass.tasks.generation.paged_cache import PagedCache, empty_kv_cache
from tensorglass.tasks.generation.recurrent_state import StateCache, StatePlace
from tensorglass.tasks.generation.short_convolutions import ShortConvolutions
from tensorglass.tasks.generation.survey import Survey


def _open_mask(*, batch_size: int, **_: Any) -> Tensor:
    """Make a mask that hides nothing, for a model whose code needs one. Paged attention ignores it."""
    return torch.zeros(batch_size, 1, 1, 1)


def _bias_as_feature(
    q: Tensor, k: Tensor, v: Tensor, biases: Tensor, scale: float
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Add a feature to the queries and the keys, whose product adds each key's `biases[token, head]` to its scores."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q = torch.nn.functional.pad(q, (0, 1), value=1)
    return q, (torch.cat([k, biases[..., None] / scale], -1), v)


class PagedStep(nn.Module):
    """One iteration of a language model on a flat batch of tokens. This is what gets compiled.

    It computes the decoder layers in `stage_layers`, which is all of them unless there is a pipeline. It has the
    model's children as its own, so that modules keep their paths.

    Attributes:
        cache_groups: For each shape and window that attention layers have, this stage's layers that store such keys.
        state_groups: For each shape that states have, the keys of this stage's states of that shape.
    """

    original: Any
    survey: Survey
    stage_layers: range

    def __init__(self, model: Any, survey: Survey, stage_layers: range) -> None:
        super().__init__()
        self._modules.update(model._modules)
        # A plain assignment would register the model as a child too.
        vars(self).update(original=model, survey=survey, stage_layers=stage_layers)
        self.cache_groups: dict[Any, list[int]] = {(x.kv_shape, x.window): [] for x in survey.attention}
        self.state_groups: dict[Any, list[Any]] = {x.shape: [] for x in survey.states}
        for number, layer in enumerate(survey.attention):
            if layer.layer not in stage_layers:
                continue
            self.register_buffer(f"alibi_slopes_{number}", layer.slopes)
            self.register_buffer(f"key_biases_{number}", layer.key_biases)
            if layer.kv_source is None:
                self.cache_groups[layer.kv_shape, layer.window].append(number)
            elif survey.attention[layer.kv_source].layer not in stage_layers:
                raise unsupported(model, "its layers share keys and values, which a pipeline's stages can't")
        for state in survey.states:
            if state.layer in stage_layers:
                self.state_groups[state.shape].append(state.key)
        # As data, the layer's number is no part of a kernel, so all layers share their kernels.
        for number in range(max(map(len, [*self.cache_groups.values(), *self.state_groups.values()]))):
            self.register_buffer(f"cache_layer_{number}", torch.tensor(number))
        # The axis of the model's `[batch, position]` that has size 1. A model that keeps states or computes its own
        # scores must see each token as a sequence of its own.
        self._unit_axis = 1 if survey.states or survey.has_own_bias else 0

    def described(self) -> dict[str, Any]:
        """Give the fields of a `Description` that say what this step keeps between iterations."""
        long_ropes = self.survey.long_ropes
        return {
            "layers": len(self.stage_layers),
            "caches": [[window or 0, len(layers)] for (_, window), layers in self.cache_groups.items()],
            "states": [len(keys) for keys in self.state_groups.values()],
            "long_rope_threshold": long_ropes.threshold if long_ropes else 0,
            "long_rope_recomputes": bool(long_ropes and long_ropes.recomputes),
        }

    def empty_arrays(self, pages: int, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Allocate zeroed keys and values for `pages` pages of this stage's layers, and as many slots of state."""
        arrays: dict[str, Tensor] = {}
        for group, ((kv_shape, _), layers) in enumerate(self.cache_groups.items()):
            if layers:
                keys, values = empty_kv_cache(pages * len(layers), kv_shape, dtype)
                arrays |= {cache_input("keys", group): keys, cache_input("values", group): values}
        for group, (shape, states) in enumerate(self.state_groups.items()):
            if states:
                arrays[cache_input("states", group)] = torch.zeros(pages * len(states), *shape)
        return arrays

    def decoder_layers(self) -> tuple[str, nn.ModuleList]:
        """Return the path of the model's list of decoder layers, and the list."""
        path = self.survey.layers_path
        if path is None:
            raise unsupported(self.original, "it has no list of layers to cut into a pipeline")
        return path, self.original.get_submodule(path)

    def forward(self, **inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the model on a batch of tokens. Return the logits, and then each of `empty_arrays`, updated.

        A pipeline stage other than the last returns its hidden states in place of the logits. The inputs' names are
        stored in engine files and dumps, and a step has only those that its model needs:

            tokens: The token ids of all the batch's chunks, end to end.
            positions: Each token's position in its sequence.
            starts: For each token, where its sequence's page table starts in each `table`.
            table, table_1, ...: For each group of attention layers, the sequences' page tables, end to end. An entry
                plus a layer's number in the group is a row of that group's `keys` and `values`.
            wanted: The indices of the tokens whose logits are needed.
            chunk_of, chunks: Where the chunks and their states are, as `StateCache` describes.
            is_long: Whether each token has the RoPE frequencies for long sequences.
            hidden: The previous pipeline stage's hidden states, unless this is the first.
        """
        model = self.original
        arrays = {name: x for name, x in inputs.items() if is_cache_array(name)}
        is_long = self._as_batch(inputs["is_long"] != 0)[..., None] if "is_long" in inputs else None
        arguments: dict[str, Any] = {"input_ids": self._as_batch(inputs["tokens"]), "use_cache": False}
        arguments["position_ids"] = self._as_batch(inputs["positions"])
        with contextlib.ExitStack() as changes:
            changes.enter_context(self._paging_attention(inputs, arrays))
            changes.enter_context(grouping_experts(model))
            changes.enter_context(ComplexAsReal())
            changes.enter_context(rope_by_token(model, self.survey.long_ropes, is_long))
            outgoing = changes.enter_context(self._cut_stage(inputs.get("hidden")))
            if self.survey.states:
                arguments |= {cache_keyword(model): self._state_cache(inputs, arrays), "use_cache": True}
                changes.enter_context(ShortConvolutions())
            logits = self._wanted_logits(arguments, inputs["wanted"])
        return outgoing[0].squeeze(self._unit_axis) if outgoing else logits, *arrays.values()

    def _as_batch(self, x: Tensor) -> Tensor:
        """Give `x[token, ...]` the two leading axes that the model's code expects."""
        return x.unsqueeze(self._unit_axis)

    def _row(self, number: int) -> Tensor:
        return self.get_buffer(f"cache_layer_{number}")

    def _wanted_logits(self, arguments: dict[str, Any], wanted: Tensor) -> Tensor:
        """Call the model, and if it can be helped, compute the logits of only the `wanted` tokens."""
        forward = self.original.forward
        head = self.original.get_output_embeddings()
        if self._unit_axis == 0 and "logits_to_keep" in inspect.signature(forward).parameters:
            logits = forward(**arguments, logits_to_keep=wanted).logits[0]
        elif self._unit_axis == 1 and head is not None:
            with head.register_forward_pre_hook(lambda _, args: (args[0][wanted], *args[1:])):
                logits = forward(**arguments).logits[:, 0]
        else:
            logits = forward(**arguments).logits.squeeze(self._unit_axis)[wanted]
        return cast(Tensor, logits)

    def _state_cache(self, inputs: dict[str, Tensor], arrays: dict[str, Tensor]) -> StateCache:
        places = {
            key: StatePlace(cache_input("states", group), self._row(number), len(keys))
            for group, keys in enumerate(self.state_groups.values())
            for number, key in enumerate(keys)
        }
        shapes = {state.key: state.shape for state in self.survey.states}
        return StateCache(arrays, shapes, places, inputs["chunk_of"], inputs["chunks"])

    @contextlib.contextmanager
    def _paging_attention(self, inputs: dict[str, Tensor], arrays: dict[str, Tensor]) -> Iterator[None]:
        """Make the model's attention layers write to the KV cache and read it. Afterwards, `arrays` has the new one."""
        survey = self.survey
        caches = {}
        # For each layer that stores keys: its cache, and its row in each page.
        places: dict[int, tuple[PagedCache, Tensor]] = {}
        for group, layers in enumerate(self.cache_groups.values()):
            if layers:
                keys, values, table = (inputs[cache_input(role, group)] for role in ("keys", "values", "table"))
                cache = caches[group] = PagedCache(keys, values, inputs["positions"], inputs["starts"], table)
                places |= {number: (cache, self._row(row)) for row, number in enumerate(layers)}
        remaining_layers = enumerate(survey.attention)

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, **modifiers: Any) -> Tensor:
            """Write the next layer's new keys and values to the KV cache, and then attend over the cache."""
            number, layer = next(remaining_layers)
            scale = scale or layer.inline_scale or q.shape[-1] ** -0.5

            def over_cache(q: Tensor) -> Tensor:
                if layer.layer not in self.stage_layers:  # Only the shape matters, since this becomes dead code.
                    return q[..., :1].expand(-1, -1, v.shape[-1]).contiguous()
                cache, row = places[number if layer.kv_source is None else layer.kv_source]
                entries = (k, v)
                if layer.key_biases is not None:
                    biases = self.get_buffer(f"key_biases_{number}")[inputs["positions"]]
                    q, entries = _bias_as_feature(q, k, v, biases, scale)
                if layer.kv_source is None:
                    cache.write(row, *entries)
                slopes = getattr(self, f"alibi_slopes_{number}")
                return cache.attend(row, q, scale, layer.window, slopes=slopes, **modifiers)

            return attend_to_latents(layer.modules[-1], q, k.shape[2], over_cache) if layer.is_latent else over_cache(q)

        def attention_function(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **settings: Any) -> Any:
            q, k, v = (x.transpose(1, 2).squeeze(self._unit_axis) for x in (q, k, v))
            modifiers = {"softcap": settings.get("softcap") or None, "sinks": settings.get("s_aux")}
            return self._as_batch(attend(q, k, v, settings.get("scaling"), **modifiers)), None

        with contextlib.ExitStack() as changes:
            make_mask = _open_mask if survey.has_own_bias else None
            changes.enter_context(replacing_attention(self.original, attention_function, make_mask))
            changes.enter_context(keeping_latents({x.modules[-1] for x in survey.attention if x.is_latent}))
            if inline := {layer.modules[-1] for layer in survey.attention if layer.inline_scale}:
                running = changes.enter_context(running_modules(self.original))
                tokens = inputs["tokens"].shape[0]
                changes.enter_context(InlineAttention(attend, tokens, lambda: not inline.isdisjoint(running)))
            yield
        for group, cache in caches.items():
            arrays |= {cache_input("keys", group): cache.keys, cache_input("values", group): cache.values}

    @contextlib.contextmanager
    def _cut_stage(self, hidden: Tensor | None) -> Iterator[list[Tensor]]:
        """Hook the decoder layers at this pipeline stage's two ends, where it has a neighbour.

        The stage's first layer gets `hidden` as its input. The last one's output is appended to the yielded list.
        """
        outgoing: list[Tensor] = []

        def replace_input(layer: Any, args: Any, kwargs: Any) -> Any:
            assert hidden is not None
            if args:
                return (self._as_batch(hidden), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": self._as_batch(hidden)}

        def keep_output(layer: Any, args: Any, output: Any) -> None:
            outgoing.append(output[0] if isinstance(output, tuple) else output)

        with contextlib.ExitStack() as hooks:
            if self.stage_layers.start > 0:
                _, layers = self.decoder_layers()
                first = layers[self.stage_layers.start]
                hooks.enter_context(first.register_forward_pre_hook(replace_input, with_kwargs=True))
            if self.stage_layers.stop < self.survey.layer_count:
                _, layers = self.decoder_layers()
                last = layers[self.stage_layers.stop - 1]
                hooks.enter_context(last.register_forward_hook(keep_output))
            yield outgoing
