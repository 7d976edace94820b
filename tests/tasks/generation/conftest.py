import pytest
from support.language_models import build, byte_tokenizer

import tensorglass as tg


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The model, a function that opens a fresh copy of it compiled, and the file."""
    model, path = build("llama"), tmp_path_factory.mktemp("llama") / "llama.tg"
    tg.LanguageModel(model, tokenizer=byte_tokenizer(), strict=True).save(path)
    return model, lambda **options: tg.load(path, **options), path
