import json
import pydoc_data.topics

import pytest
import sentencepiece
import transformers

from tensorglass.tasks.pretrained_tokenizer import open_tokenizer

LINES = [line for text in pydoc_data.topics.topics.values() for line in text.splitlines() if len(line) > 40][:900]


def train(folder, name, lines, kind):
    """Train a SentencePiece model, and give its path and its pieces."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix=str(folder / name),
        vocab_size=400,
        model_type=kind,
        character_coverage=1,
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(str(folder / f"{name}.model"))
    return str(folder / f"{name}.model"), {model.id_to_piece(n) for n in range(3, len(model))}


def vocabulary_file(folder, pieces):
    (folder / "vocab.json").write_text(json.dumps({piece: n for n, piece in enumerate(pieces)}))
    return str(folder / "vocab.json")


def marian(folder):
    source, pieces = train(folder, "source", LINES[:600], "unigram")
    target, foreign = train(folder, "target", [line[::-1].replace("a", "ä") for line in LINES[:600]], "unigram")
    vocabulary = vocabulary_file(folder, ["</s>", "<unk>", ">>fr<<", *sorted(pieces | foreign), "<pad>"])
    return transformers.MarianTokenizer(source, target, vocabulary), [">>fr<< The name", "The näme"]


def m2m_100(folder):
    model, pieces = train(folder, "both", LINES[:600], "bpe")
    vocabulary = vocabulary_file(folder, ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)])
    return transformers.M2M100Tokenizer(vocabulary, model, src_lang="fr"), []


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("make", [marian, m2m_100])
def test_a_translator_s_python_tokenizer_is_converted_to_an_equal_one(make, tmp_path):
    original, own_texts = make(tmp_path)
    fast = open_tokenizer(original, None, None, None)
    texts = [*LINES[600:], "Unknown 日本 signs", "An end</s> inside", *own_texts]
    ids = [original.encode(text) for text in texts]
    assert [fast.backend_tokenizer.encode(text).ids for text in texts] == ids
    known = [row for row in ids if original.unk_token_id not in row]
    assert fast.batch_decode(known, skip_special_tokens=True) == original.batch_decode(known, skip_special_tokens=True)
