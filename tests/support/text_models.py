"""Tiny random sentence-transformers models, with a tokenizer that knows letters."""

import string

import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

LIMIT = 200  # Past one block of keys, and several tiles of queries.
TEXTS = [
    "a short one",
    "",
    "x",
    "the quick brown fox jumps over the lazy dog " * 2,
    "  Mixed CASE, with [PAD] and spaces\r\n",
    "\ufeff世界 жизнь 🙂",
    "past the limit " * 30,
    "seventeen letters or so",
    "one that fills the second width of tile",
]
_SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": LIMIT + 2,
    "initializer_range": 0.2,
    "pad_token_id": 1,
}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
_NO_SPECIALS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
FAMILIES = {
    "bert": ("bert", {}),
    "roberta": ("roberta", {}),
    "mpnet": ("mpnet", {}),
    "modernbert": ("modernbert", {"local_attention": 8, **_NO_SPECIALS}),
    "deberta-v2": ("deberta-v2", {"position_buckets": 8, **_RELATIVE}),
    "deberta": ("deberta", {"max_relative_positions": 16, **_RELATIVE}),
    "qwen3": ("qwen3", {"num_key_value_heads": 1, "head_dim": 16}),
    "t5": ("t5", {"d_kv": 16, "d_ff": 48, "initializer_factor": 0.5}),
    "convolving": ("deberta-v2", {"conv_kernel_size": 3}),
}


def letter_tokenizer(adds_special_tokens=True):
    letters = string.ascii_lowercase
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *letters, *(f"##{letter}" for letter in letters)]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({piece: n for n, piece in enumerate(pieces)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    if adds_special_tokens:
        backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "pad", "cls", "sep")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=LIMIT, **special)


def save_checkpoint(folder, family, head=transformers.AutoModel, **settings):
    model_type, own = FAMILIES[family]
    torch.manual_seed(0)
    head.from_config(transformers.AutoConfig.for_model(model_type, **_SIZES | own | settings)).save_pretrained(folder)
    tokenizer = letter_tokenizer(adds_special_tokens=family != "qwen3")
    if family == "bert":
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = [
            "input_ids",
            "token_type_ids",
            "attention_mask",
        ]
    tokenizer.save_pretrained(folder)
    return str(folder)


def sentence_model(folder, family="bert", pooling="mean", after=(), include_prompt=True, **settings):
    transformer = modules.Transformer(save_checkpoint(folder, family))
    pool = modules.Pooling(_SIZES["hidden_size"], pooling, include_prompt=include_prompt)
    return SentenceTransformer(modules=[transformer, pool, *after], device="cpu", local_files_only=True, **settings)


def cross_encoder(folder, family="bert", labels=1):
    head = transformers.AutoModelForSequenceClassification
    return CrossEncoder(save_checkpoint(folder, family, head, num_labels=labels), device="cpu", local_files_only=True)
