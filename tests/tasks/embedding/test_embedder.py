"""`tg.Embedder` and `tensorglass embed`, against sentence-transformers."""

import json
import threading

import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer import modules
from support.helpers import run_python
from support.text_models import TEXTS, sentence_model

import tensorglass as tg
from tensorglass.cli.main import main
from tensorglass.cli.tasks import detect_task
from tensorglass.tasks.embedding import text_model
from tensorglass.tasks.embedding.batcher import TextsRequest
from tensorglass.tasks.tokenizer import Tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    after = [modules.Dense(32, 16), modules.LayerNorm(16), modules.Normalize()]
    prompts = {"query": "ask: ", "document": "tell: "}
    sentence_model(folder / "encoder", after=after, include_prompt=False, prompts=prompts).save(str(folder / "model"))
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder / "model"), device="cpu")


@pytest.fixture(scope="module")
def embedder(folder):
    embedder = tg.Embedder(folder / "model", strict=True)
    embedder.save(folder / "model.tg")
    return embedder


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prompt_name": "query"},
        {"prompt": "a longer prompt ", "batch_size": 2},
        {"truncate_dim": 5, "normalize_embeddings": True},
        {"precision": "binary"},
        {"precision": "ubinary"},
        {"convert_to_tensor": True},
    ],
    ids=str,
)
def test_vectors_are_those_of_sentence_transformers(embedder, reference, settings):
    for texts in (TEXTS, TEXTS[0], np.array(TEXTS[:2]), []):
        got = embedder.encode(texts, **settings)
        expected = reference.encode(texts, **settings)
        assert type(got) is type(expected) and got.shape == expected.shape
        np.testing.assert_allclose(got, expected, atol=1e-5, rtol=0)


def test_queries_documents_bytes_and_similarity(embedder, reference):
    queries = embedder.encode_query(TEXTS)
    documents = embedder.encode_document(TEXTS)
    expected = reference.similarity(reference.encode_query(TEXTS), reference.encode_document(TEXTS))
    np.testing.assert_allclose(embedder.similarity(queries, documents), expected, atol=1e-5)
    codes = embedder.encode(TEXTS, precision="int8")
    assert codes.dtype == np.int8 and abs(codes.astype(int) - reference.encode(TEXTS, precision="int8")).max() <= 1


def test_a_vector_has_the_same_bits_in_any_call(embedder, folder, monkeypatch):
    alone = np.stack([embedder.encode(text) for text in TEXTS])
    monkeypatch.setattr(text_model, "MAX_CHUNK_TEXTS", 4)
    assert np.array_equal(embedder.encode(iter(TEXTS[::-1] * 3)), np.tile(alone[::-1], (3, 1)))
    assert np.array_equal(tg.load(folder / "model.tg", max_batch_tokens=50, threads=1).encode(TEXTS), alone)
    results = []
    threads = [threading.Thread(target=lambda: results.append(embedder.encode(TEXTS))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.array_equal(results, [alone] * 3)


def test_a_recording_has_each_token_once_and_no_padding(embedder, reference):
    texts = [TEXTS[0], TEXTS[3]]
    with embedder.record(["0.model.encoder.layer.1", "output"]) as recording:
        vectors = embedder.encode(texts)
    (iteration,) = recording
    expected = torch.cat(reference.encode(texts, output_value="token_embeddings"))
    np.testing.assert_allclose(iteration["0.model.encoder.layer.1"][0], expected, atol=1e-5)
    assert np.array_equal(iteration.for_request(iteration.request_ids[0])["output"], vectors)


def test_requests_share_a_batch_and_an_error_stays_with_its_own(embedder):
    def request(name, *ids):
        return TextsRequest(name, [Tokens(list(ids), [0] * len(ids))], 0, np.zeros((1, 16), np.float32))

    first, second, bad, good = request("a", 2, 4, 3), request("b", 2, 3), request("c", 999), request("d", 2, 3)
    with embedder.record() as recording:
        embedder._loop.submit(first, second)
        embedder._loop.wait(second)
    assert [iteration.request_ids for iteration in recording] == [("a", "b")]
    embedder._loop.submit(bad, good)
    embedder._loop.wait(good)
    assert isinstance(bad.error, tg.IndexOutOfRange)
    assert np.array_equal(good.results, second.results) and np.array_equal(good.results[0], embedder.encode(""))


def test_memory_limit_makes_batches_smaller(embedder, folder):
    limit = 2 * embedder.report.arena_bytes
    limited = tg.load(folder / "model.tg", memory_limit=limit)
    texts = [TEXTS[3]] * 8
    assert np.array_equal(limited.encode(texts), embedder.encode(texts))


@pytest.mark.long
def test_a_saved_graph_compiles_for_each_isa(embedder, folder, reference, each_isa):
    rebuilt = tg.load(folder / "model.tg", trust_code=False)
    np.testing.assert_allclose(rebuilt.encode(TEXTS), reference.encode(TEXTS), atol=1e-5, rtol=0)


def test_progress_shows_on_request_only(embedder, capsys):
    embedder.encode(TEXTS)
    assert capsys.readouterr() == ("", "")
    embedder.encode(TEXTS, show_progress_bar=True)
    assert f"{len(TEXTS)}/{len(TEXTS)}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("texts", "settings", "error", "message"),
    [
        (["a", None], {}, tg.InputError, "Input 1 should be a string"),
        (b"a", {}, tg.InputError, "not a bytes"),
        (["\ud800"], {}, tg.InputError, "not valid Unicode"),
        ("a", {"prompt_name": "other"}, tg.OptionError, "no prompt named"),
        ("a", {"precision": "int8"}, tg.InputError, "one vector has no range"),
        (["a"], {"precision": "uint8"}, tg.InputError, "one vector has no range"),
        ("a", {"device": "cuda"}, tg.OptionError, "only on the CPU"),
        ("a", {"output_value": "token_embeddings"}, tg.OptionError, "use record"),
    ],
)
def test_bad_input_is_named(embedder, texts, settings, error, message):
    with pytest.raises(error, match=message):
        embedder.encode(texts, **settings)


def test_an_unknown_module_is_refused(tmp_path, folder):
    model = sentence_model(tmp_path / "encoder", after=[modules.WeightedLayerPooling(32)])
    model.save(str(tmp_path / "model"))
    for given in (model, tmp_path / "model"):
        with pytest.raises(tg.CaptureError, match="WeightedLayerPooling, which is not supported"):
            tg.Embedder(given)
    with pytest.raises(tg.CaptureError, match="is a SentenceTransformer, and not a CrossEncoder"):
        tg.Reranker(folder / "model")
    with pytest.raises(tg.CaptureError, match="no trained head"):
        tg.Reranker(tmp_path / "encoder")
    with pytest.raises(tg.OptionError, match="only on the CPU"):
        tg.Embedder(folder / "model", target="cuda:sm_90")


def test_a_saved_embedder_needs_no_pytorch(embedder, folder):
    printed = run_python(
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\n"
        f"import tensorglass as tg; print(tg.load({str(folder / 'model.tg')!r}).encode('a b').tolist())"
    )
    assert json.loads(printed) == embedder.encode("a b").tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("texts.txt", "one\n\n two é\n".encode()),
        ("texts.txt", "\ufeffone\r\n\r\n two é".encode()),
        ("texts.jsonl", '\ufeff{"text": "one", "id": 1}\r\n""\r\n\r\n\ufeff{"text": " two é"}\r\n'.encode()),
    ],
)
def test_the_command_embeds_lines(embedder, folder, tmp_path, capsys, name, content):
    (tmp_path / name).write_bytes(content)
    command = ["embed", str(folder / "model.tg"), str(tmp_path / name), "--prompt-name", "query"]
    expected = embedder.encode_query(["one", "", " two é"])
    assert main([*command, "-o", str(tmp_path / "out.npy")]) == 0
    assert np.array_equal(np.load(tmp_path / "out.npy"), expected)
    assert main(command) == 0
    assert [*map(json.loads, capsys.readouterr().out.splitlines())] == expected.tolist()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("texts.txt", b"fine\ncaf\xe9\n", "Line 2 of"),
        ("texts.txt", "wide".encode("utf-16-le"), "not UTF-8"),
        ("texts.jsonl", b'{"body": "a"}', "['body'] with --field"),
        ("texts.jsonl", b'{"text": null}', "should hold a string"),
        ("texts.jsonl", b'"a"\n{"text": ', "Line 2 of"),
    ],
)
def test_the_command_names_a_bad_line_and_leaves_no_file(embedder, folder, tmp_path, capsys, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert main(["embed", str(folder / "model.tg"), str(tmp_path / name), "-o", str(tmp_path / "out.npy")]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_empty_file_gives_no_rows(embedder, folder, tmp_path):
    (tmp_path / "texts.txt").touch()
    command = ["embed", str(folder / "model.tg"), str(tmp_path / "texts.txt"), "-o", str(tmp_path / "out.npy")]
    for flags, width in ([], 16), (["--truncate-dim", "5"], 5), (["--truncate-dim", "99"], 16):
        assert main([*command, *flags]) == 0
        assert np.load(tmp_path / "out.npy").shape == (0, width)


def test_a_task_is_detected_only_from_evidence(folder):
    assert detect_task(str(folder / "model")) == "embed"
    with pytest.raises(tg.TensorglassError, match="does not say what it is for"):
        detect_task(str(folder / "encoder"))


@pytest.mark.long
def test_compile_saves_the_task_or_says_that_pooling_is_left_out(embedder, folder, tmp_path, capsys):
    command = ["compile", str(folder / "model"), "-o", str(tmp_path / "out.tg")]
    assert main([*command, "--task", "auto"]) == 0
    assert "pooling" not in capsys.readouterr().err
    assert np.array_equal(tg.load(tmp_path / "out.tg", trust_code=False).encode(TEXTS), embedder.encode(TEXTS))
    assert main(command) == 0
    assert "pooling are left out" in capsys.readouterr().err
    assert isinstance(tg.load(tmp_path / "out.tg"), tg.Engine)
