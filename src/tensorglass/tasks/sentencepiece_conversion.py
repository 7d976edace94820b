"""Converts the translation models' tokenizers that Transformers has only in Python, so that they can be saved.

Marian's and M2M100's cut text with a SentencePiece model, and then look the pieces up in a vocabulary of their own.
"""

from typing import Any

import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from tensorglass.errors import OptionError

# The attribute that has the SentencePiece model for a tokenizer's input, by the tokenizer's class.
_SOURCE_MODELS = {"MarianTokenizer": "spm_source", "M2M100Tokenizer": "sp_model"}
# The scores of the pieces that only the other language has. A character beats the unknown token, and nothing else does.
_FOREIGN_CHARACTER = -1e3
_FOREIGN_PIECE = -1e6
_PROBES = ("Hello, world!", "  Two  spaces,\ta tab and\na line: 12.5% of the ﬁrst.  ", "")


def converted(tokenizer: Any) -> Any:
    """Make a fast tokenizer that gives the same ids as `tokenizer`, or return None if that can't be done."""
    source = getattr(tokenizer, _SOURCE_MODELS.get(type(tokenizer).__name__, ""), None)
    if source is None or getattr(tokenizer, "separate_vocabs", False):
        return None
    try:
        from sentencepiece import sentencepiece_model_pb2
    except ModuleNotFoundError:  # The tokenizer has needed SentencePiece already, but not this module of it.
        raise OptionError(f"Converting a {type(tokenizer).__name__} needs the package protobuf.") from None

    messages: Any = sentencepiece_model_pb2  # Its classes are made as it is imported.
    proto = messages.ModelProto.FromString(source.serialized_model_proto())
    backend = tokenizers.Tokenizer(_model(tokenizer, proto))
    steps = [normalizers.Replace(tokenizers.Regex(" +"), " "), normalizers.Strip()]
    if character_map := proto.normalizer_spec.precompiled_charsmap:
        steps.insert(0, normalizers.Precompiled(character_map))
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(tokenizer.all_special_tokens)
    backend.add_tokens(list(getattr(tokenizer, "supported_language_codes", ())))
    *before, end = [(tokenizer.convert_ids_to_tokens(token), token) for token in tokenizer.encode("")]
    template = [*(name for name, _ in before), "$A", end[0]]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[*before, end])
    if any(backend.encode(text).ids != tokenizer.encode(text) for text in _PROBES):
        return None
    named = {name: x for name, x in tokenizer.special_tokens_map.items() if isinstance(x, str)}
    cleans_up = tokenizer.clean_up_tokenization_spaces
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, clean_up_tokenization_spaces=cleans_up, **named
    )


def _model(tokenizer: Any, proto: Any) -> Any:
    """Make the model that cuts words as the SentencePiece model `proto` does, but has `tokenizer`'s ids."""
    vocabulary = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
    scores = {x.piece: x.score for x in proto.pieces if x.type == x.NORMAL and x.piece in vocabulary}
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        merges = generate_merges({piece: vocabulary[piece] for piece in scores}, scores)
        return tokenizers.models.BPE(vocabulary, merges, unk_token=tokenizer.unk_token, fuse_unk=True)
    pieces = {token: piece for piece, token in vocabulary.items()}
    listed = [pieces.get(token, f"<unused {token}>") for token in range(max(pieces) + 1)]
    scored = [(x, scores.get(x, _FOREIGN_CHARACTER if len(x) == 1 else _FOREIGN_PIECE)) for x in listed]
    return tokenizers.models.Unigram(scored, unk_id=tokenizer.unk_token_id)
