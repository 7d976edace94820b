"""A tiny random model of each family that docs/families.md lists, and that page's table.

`python -m support.families`, in `tests/`, writes the table.
"""

# ruff: noqa: C408

import torch
import transformers

import tensorglass as tg
from support.language_models import VOCABULARY
from support.paths import ROOT
from tensorglass.tasks.generation.paging_check import check_paging
from tensorglass.tasks.generation.survey import survey_model

PAGE = ROOT / "docs" / "families.md"
START = "<!-- tests/support/families.py writes everything below. -->"

_TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=None)
_SMALL = dict(_TOKENS, hidden_size=64, num_hidden_layers=2)
_MHA = dict(_SMALL, intermediate_size=96, num_attention_heads=4, max_position_embeddings=512)
_GQA = dict(_MHA, num_key_value_heads=2)
_HEAD = dict(_GQA, head_dim=16)
_GPT = dict(_TOKENS, n_embd=64, n_layer=2, n_head=4, n_positions=512)
_MIXED = dict(_HEAD, sliding_window=8, layer_types=["sliding_attention", "full_attention"])
_SHARED = dict(_MIXED, num_hidden_layers=4, layer_types=_MIXED["layer_types"] * 2, num_kv_shared_layers=2)
_SHARED |= dict(vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=8)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
_LOCAL_EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)
_HYBRID = dict(layer_types=["linear_attention", "full_attention"])
_DELTA = dict(_HEAD, **_HYBRID, linear_key_head_dim=16, linear_value_head_dim=8)
_DELTA |= dict(linear_num_key_heads=2, linear_num_value_heads=4)
_SSD = dict(_GQA, mamba_n_heads=8, mamba_d_head=16, mamba_d_state=8, mamba_n_groups=1, mamba_chunk_size=16)
_LATENT = dict(_MHA, num_key_value_heads=4, kv_lora_rank=16, q_lora_rank=24)
_LATENT |= dict(qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=12)
_DEEPSEEK = dict(_LATENT, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
_DEEPSEEK |= dict(first_k_dense_replace=1, n_group=2, topk_group=1)
LONG_ROPE = dict(rope_type="longrope", rope_theta=1e4, factor=4.0, original_max_position_embeddings=40)
LONG_ROPE |= dict(short_factor=[1.0] * 8, long_factor=[3.0] * 8)

FAMILIES = {
    "bamba": dict(_SSD, attn_layer_indices=[1]),
    "bert": _MHA,
    "bloom": dict(_TOKENS, hidden_size=64, n_layer=2, n_head=4),
    "codegen": dict(_GPT, rotary_dim=8),
    "cohere": _GQA,
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "falcon": dict(_SMALL, num_attention_heads=4, alibi=True, max_position_embeddings=512),
    "falcon_h1": dict(_SSD, head_dim=16, mamba_d_ssm=128),
    "falcon_mamba": dict(_SMALL, state_size=8),
    "gemma": _HEAD,
    "gemma2": _MIXED,
    "gemma3_text": _MIXED,
    "gemma3n_text": dict(_SHARED, intermediate_size=[96] * 4, laurel_rank=8, activation_sparsity_pattern=[0.0] * 4),
    "gemma4_text": dict(_SHARED, global_head_dim=32),
    "glm4": _HEAD,
    "gpt2": _GPT,
    "gpt_bigcode": _GPT,
    "gpt_neo": dict(
        _TOKENS, hidden_size=64, num_layers=2, num_heads=4, attention_types=[[["global", "local"], 1]], window_size=8
    ),
    "gpt_neox": _MHA,
    "gpt_oss": dict(_MIXED, **_LOCAL_EXPERTS),
    "gptj": dict(_GPT, rotary_dim=8),
    "granite": _GQA,
    "granitemoehybrid": dict(_SSD, **_HYBRID, **_LOCAL_EXPERTS, shared_intermediate_size=32),
    "jamba": dict(_GQA, attn_layer_period=2, attn_layer_offset=1, num_experts=4, mamba_d_state=8),
    "jetmoe": dict(_SMALL, **_LOCAL_EXPERTS, num_key_value_heads=2, kv_channels=16, intermediate_size=64),
    "kimi_linear": dict(_DEEPSEEK, **_HYBRID, num_experts=4, linear_head_dim=16, linear_num_heads=4),
    "lfm2": dict(_GQA, layer_types=["conv", "full_attention"]),
    "lfm2_moe": dict(_GQA, **_EXPERTS, num_dense_layers=1, layer_types=["conv", "full_attention"]),
    "llama": _GQA,
    "llama4_text": dict(_HEAD, **_LOCAL_EXPERTS, intermediate_size_mlp=96, no_rope_layers=[1, 0]),
    "mamba": dict(_SMALL, state_size=8),
    "mamba2": dict(_SMALL, state_size=8, num_heads=8, head_dim=16, n_groups=2, chunk_size=16),
    "minicpm3": _LATENT,
    "mistral": dict(_GQA, sliding_window=8),
    "mixtral": dict(_GQA, **_LOCAL_EXPERTS),
    "mpt": dict(_TOKENS, d_model=64, n_heads=4, n_layers=2),
    "nemotron_h": dict(
        _HEAD, hybrid_override_pattern="M*", mamba_num_heads=8, mamba_head_dim=16, ssm_state_size=8, chunk_size=16
    ),
    "olmo2": _GQA,
    "olmo_hybrid": _DELTA,
    "opt": dict(_SMALL, ffn_dim=96, word_embed_proj_dim=64, num_attention_heads=4),
    "phi": _MHA,
    "phi3": dict(_GQA, original_max_position_embeddings=40, rope_parameters=LONG_ROPE),
    "qwen2": _GQA,
    "qwen3": _HEAD,
    "qwen3_5_text": _DELTA,
    "qwen3_moe": dict(_HEAD, **_EXPERTS),
    "qwen3_next": dict(_DELTA, **_EXPERTS, shared_expert_intermediate_size=32),
    "recurrent_gemma": dict(_HEAD, num_hidden_layers=3, lru_width=64, attention_window_size=8),
    "rwkv": dict(_SMALL, context_length=64),
    "smollm3": dict(_GQA, no_rope_layers=[1, 0]),
    "starcoder2": dict(_GQA, sliding_window=8),
    "zamba2": dict(_MHA, mamba_d_state=8, n_mamba_heads=8, chunk_size=16, layers_block_type=["mamba", "hybrid"]),
}


def family(kind, **changes):
    """The weights are drawn wide, so that a wrong mask, state or position changes the tokens."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(FAMILIES[kind] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    model.generation_config.eos_token_id = None
    model.set_attn_implementation("eager")  # The fused one leaves out soft caps.
    return model


@torch.no_grad()
def _row(kind):
    model = family(kind)
    try:
        survey = survey_model(model)
        check_paging(model, survey)
    except tg.CaptureError as error:
        return f"| `{kind}` | Refused, since {str(error).split('since ', 1)[1].rstrip('.')} | |"
    layers, states = survey.attention, survey.states
    kept = {
        "pages": any(x.window is None and not x.is_latent for x in layers),
        "pages of latents": any(x.is_latent for x in layers),
        "a window's pages": any(x.window for x in layers),
        "a convolution's inputs": any(x.key.is_convolution for x in states),
        "a recurrent state": any(not x.key.is_convolution for x in states),
    }
    notes = {
        "inline attention": any(x.inline_scale for x in layers),
        "ALiBi": any(x.slopes is not None for x in layers),
        "a bias by position": any(x.key_biases is not None for x in layers),
        "several cache shapes": len({x.kv_shape for x in layers}) > 1,
        "shared keys and values": any(x.kv_source is not None for x in layers),
        "`longrope`": survey.long_ropes is not None,
        "experts": any("expert" in name for name, _ in model.named_modules()),
    }
    cells = (", ".join(text for text, holds in column.items() if holds) for column in (kept, notes))
    return f"| `{kind}` | {' | '.join(cells)} |"


def page():
    table = ["| `model_type` | A request keeps | The tested model also has |", "| --- | --- | --- |"]
    return "\n".join([f"{PAGE.read_text().split(START)[0]}{START}\n", *table, *map(_row, FAMILIES), ""])


if __name__ == "__main__":
    PAGE.write_text(page())
