import pytest
from support.speech import byte_tokenizer, tiny_whisper

import tensorglass as tg


@pytest.fixture(scope="session")
def whisper():
    return tiny_whisper()


@pytest.fixture(scope="session")
def transcriber(whisper):
    return tg.Transcriber(whisper, tokenizer=byte_tokenizer(), threads=1)


@pytest.fixture(scope="session")
def saved_transcriber(transcriber, tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "whisper.tg"
    transcriber.save(path)
    return path
