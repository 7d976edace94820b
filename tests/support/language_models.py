"""Small random language models, and Transformers' own greedy output as their oracle."""

import functools
import random

import tokenizers
import torch
import transformers

import tensorglass as tg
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


CONTROL_TOKENS = ["<end>", "<turn>", "<over>"]


def make_tokenizer(family, **settings):
    """A tokenizer with `CONTROL_TOKENS` and the ordinary added token "<call>", built as that family's are."""
    models, splitters, decoders = tokenizers.models, tokenizers.pre_tokenizers, tokenizers.decoders
    letters = [chr(code) for code in range(33, 127)]
    pieces = [*letters, "▁", "▁▁", "▁a", "▁n", "▁.", "▁'"]
    if family == "gpt2":
        backend = tokenizers.Tokenizer(models.BPE(_numbered(sorted(splitters.ByteLevel.alphabet())), []))
        backend.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    elif family == "llama":
        vocabulary = _numbered(pieces + [f"<0x{byte:02X}>" for byte in range(256)])
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "n")], byte_fallback=True))
        backend.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
    elif family == "t5":
        backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in ["<unk>", "\n", *pieces]], 0))
        backend.pre_tokenizer = splitters.Metaspace()
        backend.decoder = decoders.Metaspace()
        settings["clean_up_tokenization_spaces"] = True
    else:
        vocabulary = _numbered(["[UNK]", *letters, *(f"##{letter}" for letter in letters)])
        backend = tokenizers.Tokenizer(models.WordPiece(vocabulary))
        backend.normalizer = tokenizers.normalizers.Lowercase()
        backend.pre_tokenizer = splitters.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        settings["clean_up_tokenization_spaces"] = True
    backend.add_special_tokens(CONTROL_TOKENS)
    backend.add_tokens(["<call>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", **settings)


def _numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}


def with_tokenizer(tokenizer):
    """A language model for this tokenizer. All have the same graph, so that only the first is slow to compile."""
    model = build("gpt2", n_layer=1, n_embd=8, n_head=1, n_positions=8192, vocab_size=400, eos_token_id=399)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return tg.LanguageModel(model, tokenizer=tokenizer)
