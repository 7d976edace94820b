import json

import numpy as np
import pytest
import torch
import transformers
from support.encoder_decoders import CONFIGS, answer, build, sources_of
from support.helpers import assert_same, relative_error, run_python
from support.hub import skip_if_hub_is_unreachable
from support.language_models import byte_tokenizer

import tensorglass as tg
from tensorglass.cli.main import main
from tensorglass.program.container import Container

SOURCES = sources_of(1, 16, 17, 45)
ARTICLE = (
    "The town council voted on Tuesday to rebuild the old stone bridge, which has been closed since a flood damaged "
    "two of its arches last spring. The work is expected to take eighteen months and to cost four million pounds. "
    "Until then, drivers must go on using a detour of eleven miles. Shop owners on both banks said that their trade "
    "had fallen by a third, and asked for a temporary footbridge. The mayor promised an answer by the end of May."
)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """The model and its file. Its generation configuration has something of everything."""
    model, path = build("t5"), tmp_path_factory.mktemp("t5") / "t5.tg"
    plain = answer(model, SOURCES[1])
    model.generation_config.update(
        eos_token_id=plain[6],
        max_length=36,
        min_length=5,
        forced_eos_token_id=plain[6],
        bad_words_ids=[[plain[1]], plain[2:4]],
        suppress_tokens=[plain[4]],
        begin_suppress_tokens=[plain[0]],
        repetition_penalty=1.3,
        encoder_no_repeat_ngram_size=1,
        renormalize_logits=True,
    )
    tg.LanguageModel(model, tokenizer=byte_tokenizer(), strict=True).save(path)
    return model, path


def logits_of(model, source, tokens):
    config = model.generation_config
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    with torch.no_grad():
        return model(input_ids=torch.tensor([source]), decoder_input_ids=torch.tensor([[start, *tokens]])).logits[0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_beams": 4},
        {"num_beams": 3, "forced_bos_token_id": 7, "max_new_tokens": 9, "decoder_start_token_id": 5},
        {"min_length": 30, "no_repeat_ngram_size": 2},
    ],
)
def test_a_call_gives_what_the_same_call_gives_in_transformers(t5, settings):
    model, path = t5
    expected = [answer(model, source, **settings) for source in SOURCES]
    llm = tg.load(path, max_batch_tokens=7)
    assert llm.generate(SOURCES, **settings) == expected
    assert llm.generate(SOURCES[2], **settings) == expected[2] and llm.usage.pages_held == 0


def test_logits_are_right_past_the_greatest_relative_distance(t5):
    model, path = t5
    (tokens,) = sources_of(90)
    assert_same(torch.from_numpy(tg.load(path).logits(SOURCES[3], tokens)), logits_of(model, SOURCES[3], tokens), 1e-4)


def test_each_request_is_encoded_once_and_shares_nothing(t5):
    llm = tg.load(t5[1])
    source, tokens = SOURCES[3], SOURCES[2] * 2
    with llm.record("source") as recording:
        first = llm.submit(source, request_id="first", num_beams=3)
        llm.step()
        assert llm.usage.pages_held == 4
        assert llm.submit(source, request_id="late", num_beams=3).result() == first.result()
    assert [(x.request_ids, x["source"].tolist()) for x in recording] == [((x,), source) for x in ("first", "late")]
    assert not np.allclose(llm.logits(source, tokens)[-1], llm.logits(source[1:], tokens)[-1], atol=1e-3)
    cancelled = llm.submit(source, num_beams=3)
    llm.step(), llm.step(), cancelled.cancel()
    assert llm.usage.pages_held == llm.usage.shared_tokens == 0 and cancelled.prompt_tokens == source


@pytest.mark.parametrize(("num_beams", "pages"), [(1, 7), (3, 13)])
def test_a_small_cache_changes_no_answer(t5, num_beams, pages):
    roomy = tg.load(t5[1])
    tight = tg.load(t5[1], cache_bytes=pages * roomy.usage.page_bytes)
    settings = {"num_beams": num_beams, "min_length": 35}
    assert tight.generate(SOURCES, **settings) == roomy.generate(SOURCES, **settings)
    assert tight.usage.iterations > roomy.usage.iterations and tight.usage.pages_held == 0
    with pytest.raises(tg.InputError, match="cache_bytes"):
        tight.generate([5] * (16 * pages - 15))


def test_the_debugger_and_the_profiler_see_both_halves(t5, tmp_path):
    model, path = t5
    llm = tg.load(path)
    names = ["encoder.final_layer_norm", "decoder.block.1"]
    with llm.record(names) as recording, llm.dump(tmp_path / "dump"), tg.profile() as profile:
        llm.submit(SOURCES[1], 3, request_id="beams", num_beams=2)
        llm.submit(SOURCES[2], 3, request_id="greedy").result()
    encoded = model.encoder(torch.tensor(SOURCES[2:3])).last_hidden_state.detach()
    assert_same(torch.from_numpy(recording[1].for_request("greedy")[names[0]]), encoded, 1e-4)
    assert [recording[3].for_request(x)[names[1]].shape[1] for x in ("beams", "greedy")] == [2, 1]
    dumped = tg.load_dumps(tmp_path / "dump")
    assert [x.number for x in dumped] == [0, 1, 2, 3, 4] and "source" in dumped[0] and "keys" not in dumped[2]
    modules = {module for kernel in llm.report.kernels for module in kernel.modules}
    assert {"encoder.block.1.layer.0.SelfAttention.o", "lm_head"} <= modules and set(names) <= set(llm.tensor_names)
    llm.save_report(tmp_path / "report.html", profile)
    with pytest.raises(tg.UnknownKey, match="blok"), llm.record("decoder.blok.1"):
        pass


def test_the_file_has_the_embedding_once_and_needs_no_pytorch(t5, tmp_path, capsys):
    model, path = t5
    sizes = {name: size for name, (_, size, _) in Container(path).sections.items()}
    extra = sizes["weights"] + sizes["encoder.weights"] - sum(x.nbytes for x in model.parameters())
    assert extra < model.shared.weight.nbytes / 2
    llm = tg.load(path)
    llm.save(tmp_path / "again.tg")
    assert (tmp_path / "again.tg").stat().st_size < path.stat().st_size + 1000
    text = llm.generate("Hello there", num_beams=2)
    assert "".join(llm.stream("Hello there", num_beams=2)) == text
    run_python(
        f"import sys, tensorglass as tg; text = tg.load({str(tmp_path / 'again.tg')!r}).generate('Hello there', "
        f"num_beams=2); assert text == {text!r} and 'torch' not in sys.modules"
    )
    assert main(["generate", str(path), "Hello there", "--raw", "--num-beams", "2", "-n", "35", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == text


@pytest.mark.parametrize(
    ("kind", "options", "error", "reason"),
    [
        ("mvp", {}, tg.CaptureError, "attention interface"),
        ("t5", {"calibration": "text", "precision": "int4"}, tg.OptionError, "calibration"),
    ],
)
def test_what_can_not_run_is_refused_with_its_reason(kind, options, error, reason):
    with pytest.raises(error, match=reason):
        tg.LanguageModel(build(kind), **options)


@pytest.mark.long
def test_an_encoder_that_is_traced_for_only_some_lengths_is_refused():
    model = build("pegasus_x", block_size=8, num_global_tokens=2, encoder_layers=1, decoder_layers=1)
    with pytest.raises(tg.CaptureError, match="input's length"):
        tg.LanguageModel(model)


def test_a_decoder_whose_tokens_meet_outside_attention_is_refused():
    model = build("t5")
    model.decoder.final_layer_norm.register_forward_hook(lambda module, args, x: x.cumsum(1))
    with pytest.raises(tg.CaptureError, match="logits change"):
        tg.LanguageModel(model)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["bart", "marian", "m2m_100", "t5gemma"])
def test_each_family_says_what_transformers_says(kind):
    model = build(kind)
    llm = tg.LanguageModel(model, strict=True)
    assert_same(torch.from_numpy(llm.logits(*SOURCES[2:])), logits_of(model, *SOURCES[2:]), 1e-4)
    # A random model would soon repeat one token.
    for settings in {"no_repeat_ngram_size": 1}, {"num_beams": 4, "no_repeat_ngram_size": 2}:
        assert llm.generate(SOURCES[:3], **settings) == [answer(model, source, **settings) for source in SOURCES[:3]]
    # M2M100 gives its padding token no position.
    padding = {"decoder_start_token_id": 1, "max_new_tokens": 1}
    assert llm.generate(SOURCES[1], **padding) == answer(model, SOURCES[1], **padding)
    if "max_position_embeddings" in CONFIGS[kind]:
        assert llm.generate([5] * 100, 200, min_length=200) == answer(model, [5] * 100, max_length=100, min_length=200)
        with pytest.raises(tg.InputError, match="101 tokens"):
            llm.generate([5] * 101)


@pytest.mark.long
@pytest.mark.parametrize(
    ("precision", "cache_dtype", "error"), [("bfloat16", None, 0.05), ("int8", "int8", 0.1), ("int4", None, 0.6)]
)
def test_a_lower_precision_is_close_and_survives_compiling_again(precision, cache_dtype, error, tmp_path):
    model, kept = build("bart"), ["model.encoder.layers.0", "*.encoder_attn.[qk]_proj"]
    llm = tg.LanguageModel(model, precision, cache_dtype=cache_dtype, keep_float32=kept)
    logits = llm.logits(SOURCES[3], SOURCES[1])
    assert 1e-5 < relative_error(torch.from_numpy(logits), logits_of(model, SOURCES[3], SOURCES[1])) < error
    assert len(llm.report.float32_layers) == 10
    llm.save(tmp_path / "bart.tg")
    again = tg.load(tmp_path / "bart.tg", trust_code=False)
    assert_same(torch.from_numpy(again.logits(SOURCES[3], SOURCES[1])), torch.from_numpy(logits), 1e-4)


@pytest.mark.hub
@pytest.mark.long
def test_t5_small_says_what_transformers_says():
    name = "google-t5/t5-small"
    with skip_if_hub_is_unreachable():
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    llm = tg.LanguageModel(name, strict=True)
    texts = ["translate English to German: The house is wonderful.", f"summarize: {ARTICLE}"]
    sources = tokenizer(texts).input_ids
    for settings in {"max_new_tokens": 50}, {"num_beams": 4}:
        expected = [answer(model, source, **settings) for source in sources]
        assert llm.generate(sources, **settings) == expected
        assert llm.generate(texts, **settings) == tokenizer.batch_decode(expected, skip_special_tokens=True)
