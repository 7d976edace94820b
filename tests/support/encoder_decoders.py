"""Tiny random encoder-decoders, and Transformers' answers for them."""

import torch
import transformers

VOCABULARY = 300
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_RELATIVE = {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20}
_BART = {
    "d_model": 32,
    "max_position_embeddings": 100,
    "decoder_start_token_id": 2,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
for _part in "encoder", "decoder":
    _BART |= {f"{_part}_layers": 2, f"{_part}_attention_heads": 4, f"{_part}_ffn_dim": 48}
_GEMMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GEMMA |= {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 7, "vocab_size": VOCABULARY}
_BERT = {"model_type": "bert", "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_BERT |= {"num_attention_heads": 4, "vocab_size": VOCABULARY}
CONFIGS = {
    "t5": _T5 | _RELATIVE,
    "mt5": _T5 | _RELATIVE | {"num_decoder_layers": 3},
    "umt5": _T5 | _RELATIVE,
    "bart": _BART,
    "mbart": _BART | {"scale_embedding": True},
    "marian": _BART | {"decoder_vocab_size": VOCABULARY},
    "pegasus": _BART,
    "m2m_100": _BART,
    "blenderbot": _BART,
    "blenderbot-small": _BART,
    "plbart": _BART,
    "t5gemma": {"encoder": _GEMMA, "decoder": _GEMMA},
    "encoder-decoder": {
        "encoder": _BERT,
        "decoder": _BERT | {"is_decoder": True, "add_cross_attention": True},
        "decoder_start_token_id": 1,
    },
}


def build(kind, **changes):
    """Make a model whose answers depend on its input and on the positions, and vary from token to token."""
    torch.manual_seed(0)
    fields = {name: dict(x) if isinstance(x, dict) else x for name, x in CONFIGS.get(kind, _BART).items()}
    config = transformers.AutoConfig.for_model(kind, **{"vocab_size": VOCABULARY} | fields | changes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                weight.normal_(std=1 if "relative" in name else 0.3)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
    return model


def sources_of(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def answer(model, source, **settings):
    """Give the tokens that Transformers generates after the decoder's start token, or after a decoder's prompt."""
    ids = torch.tensor([source])
    made = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()
    return made[1 if model.config.is_encoder_decoder else len(source) :]
