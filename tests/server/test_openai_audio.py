"""The official client gets, from the audio routes, the library's transcript."""

import openai
import pytest
from openai.types.audio import Transcription, TranscriptionVerbose
from support.serving import serving, wait_until
from support.speech import babble, sound_file

pytestmark = pytest.mark.long  # For the time that Whisper takes to compile.

SOUND = sound_file(babble(3))
FIELDS = {"model": "ears", "file": ("talk.wav", SOUND)}


@pytest.fixture(scope="module")
def server(transcriber):
    with serving({"ears": transcriber}, max_audio_seconds=60) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def transcript(transcriber):
    made = transcriber.transcribe(SOUND)
    assert len(made.segments) > 1
    return made


def test_each_format_has_the_librarys_transcript(client, transcript):
    reply = Transcription.model_validate(client.audio.transcriptions.create(**FIELDS).to_dict())
    assert (reply.text, reply.usage.seconds) == (transcript.text.strip(), 3)
    for form, expected in {"text": f"{reply.text}\n", "srt": transcript.as_srt(), "vtt": transcript.as_vtt()}.items():
        assert client.audio.transcriptions.create(**FIELDS, response_format=form) == expected


def test_verbose_json_has_segments_and_words(client, transcriber):
    expected = transcriber.transcribe(SOUND, language="de", initial_prompt="Hallo", word_timestamps=True)
    reply = client.audio.transcriptions.create(
        **FIELDS, language="de", prompt="Hallo", response_format="verbose_json", timestamp_granularities=["word"]
    )
    reply = TranscriptionVerbose.model_validate(reply.to_dict())
    assert (reply.language, reply.duration) == ("de", 3)
    assert [(x.start, x.end, x.tokens) for x in reply.segments] == [
        (x.start, x.end, x.tokens) for x in expected.segments
    ]
    assert [(x.word, x.end) for x in reply.words] == [
        (w.text.strip(), w.end) for x in expected.segments for w in x.words
    ]


def test_a_stream_has_an_event_for_each_segment(client, transcript):
    *deltas, done = client.audio.transcriptions.create(**FIELDS, stream=True)
    assert len(deltas) == len(transcript.segments)
    assert "".join(x.delta for x in deltas).strip() == done.text == transcript.text.strip()


def test_a_recording_is_translated(client, transcriber, transcript):
    translated = transcriber.transcribe(SOUND, task="translate").text
    assert client.audio.translations.create(**FIELDS).text == translated.strip() != transcript.text.strip()


def test_a_client_that_leaves_frees_the_transcribers_pages(server, client, transcriber):
    long = sound_file(babble(50))
    with client.audio.transcriptions.create(model="ears", file=long, stream=True) as stream:
        next(stream)
    wait_until(lambda: server.metric("requests_total", status=499))
    wait_until(lambda: server.metric("cache_pages_held") == 0)


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"file": b"not a sound"}, 400, "no sound file"),
        ({"file": sound_file(babble(0.1).repeat(620), "flac", "flac")}, 413, "max_audio_seconds is 60"),
        ({"language": "tlh"}, 400, "no language"),
        ({"response_format": "diarized_json"}, 400, "response_format"),
        ({"timestamp_granularities": ["word"]}, 400, "verbose_json"),
    ],
    ids=["damaged", "long", "language", "format", "words"],
)
def test_bad_recordings_and_settings_are_refused(client, fields, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as raised:
        client.audio.transcriptions.create(**FIELDS | fields)
    assert raised.value.status_code == status


def test_a_path_in_place_of_an_upload_is_not_opened(server, tmp_path):
    (tmp_path / "talk.wav").write_bytes(SOUND)
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    answer = server.ask("/v1/audio/transcriptions", f"file={tmp_path / 'talk.wav'}".encode(), form)
    assert (answer.status, answer.json["error"]["param"]) == (400, "file")
