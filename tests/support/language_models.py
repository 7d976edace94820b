"""Small random language models, and Transformers' own greedy output as their oracle."""

import functools
import random

import tokenizers
import torch
import transformers

from support.hub import skip_if_hub_is_unreachable

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Once", "The three primary colours of light are", "A compiler reads a program and checks it. " * 5 + "Then"]
VOCABULARY = 300
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
CONFIGS = {
    "llama": _SIZES | {"tie_word_embeddings": True},
    "mistral": _SIZES | {"sliding_window": 21, "head_dim": 20, "num_key_value_heads": 3},
    "qwen2": _SIZES | {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    "qwen3": _SIZES | {"head_dim": 32, "num_attention_heads": 7, "num_key_value_heads": 1},
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 256},
}
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ m.role }}: {% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}{% endfor %}assistant:"
)


def build(kind, **changes):
    """The weights are large enough that each token depends on its whole context."""
    torch.manual_seed(0)
    ends = {"eos_token_id": None, "bos_token_id": None, "pad_token_id": None, "initializer_range": 0.15}
    config = transformers.AutoConfig.for_model(kind, **(CONFIGS.get(kind, _SIZES) | ends | changes))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def pretrained(name):
    with skip_if_hub_is_unreachable():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)


def prompts_of(*lengths, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(VOCABULARY) for _ in range(length)] for length in lengths]


def greedy(model, prompt, count):
    tokens = torch.tensor([prompt])
    made = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False)
    return made[0, len(prompt) :].tolist()


@functools.cache
def byte_tokenizer():
    """Most tokens are single bytes, so characters are often split between them."""
    raw = tokenizers.ByteLevelBPETokenizer()
    words = [f"{a}{b}{a} " for a in "abcdefgh" for b in "stuvwxyz"] * 2
    raw.train_from_iterator(words, VOCABULARY, special_tokens=["<end>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(raw.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)
