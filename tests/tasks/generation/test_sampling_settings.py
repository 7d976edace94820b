"""Penalties, biases, `n`, log-probabilities, callbacks and the model's own defaults. Transformers is the oracle."""

import collections
import copy
import json
import warnings

import numpy as np
import pytest
import torch
import transformers
from support.encoder_decoders import answer
from support.language_models import build, byte_tokenizer, prompts_of

import tensorglass as tg
from tensorglass.cli.main import main
from tensorglass.tasks.generation import sampling
from tensorglass.tasks.generation.sampling import Sampler
from tensorglass.tasks.generation.settings import Settings

PROMPT, OTHER = prompts_of(40, 7)


@pytest.fixture(scope="module")
def llm(llama):
    return llama[1]()


@pytest.mark.parametrize("beams", [1, 3])
def test_bias_penalty_minimum_and_callback_come_in_transformers_order(llama, llm, beams):
    stop = llm.generate(PROMPT, 1)[0]
    biases = {PROMPT[3]: 4.0, PROMPT[9]: 3.0, stop: 6.0}

    def halve_odd(_, logits):
        logits[..., 1::2] /= 2
        return logits

    shared = {"max_new_tokens": 20, "repetition_penalty": 1.7, "min_new_tokens": 6, "num_beams": beams}
    sequence_bias = {(token,): bias for token, bias in biases.items()}
    expected = answer(
        llama[0], PROMPT, sequence_bias=sequence_bias, eos_token_id=stop, logits_processor=[halve_odd], **shared
    )
    assert len(expected) > 6
    assert llm.generate(PROMPT, logit_bias=biases, stop_tokens=[stop], logits_callback=halve_odd, **shared) == expected


def test_presence_and_frequency_penalties_count_only_the_answer(llm):
    made = llm.generate(PROMPT, 30, presence_penalty=-4, frequency_penalty=0.9)
    assert max(collections.Counter(made).values()) > 2
    for count, logits in enumerate(llm.logits(PROMPT + made[:-1])[len(PROMPT) - 1 :]):
        occurrences = np.bincount(made[:count], minlength=len(logits))
        assert made[count] == (logits + 4 * (occurrences > 0) - 0.9 * occurrences).argmax()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.7, 0, 1, 0.05), (2, 600, 0.9, 0.02), (3, 0, 0.95, 0), (0.6, 0, 0.9999, 0), (1.5, 20, 0.7, 0.3)],
)
def test_each_token_gets_the_share_of_draws_that_transformers_gives_it(monkeypatch, temperature, top_k, top_p, min_p):
    logits = torch.randn(1, 1500, generator=torch.Generator().manual_seed(0)) * 3
    logits[0, 200:600] = -torch.inf
    scores = transformers.TemperatureLogitsWarper(float(temperature))(None, logits)
    scores = transformers.TopKLogitsWarper(top_k or 1500)(None, scores)
    scores = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, scores))
    expected = scores.softmax(-1)[0].numpy()
    # With evenly spaced fractions for its random numbers, each share is right to one draw.
    draws = 1000
    monkeypatch.setattr(sampling, "_uniform", lambda _, number: (number + 0.5) / draws)
    sampler = Sampler(Settings(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p))
    counts = np.bincount([sampler.pick(logits[0].numpy(), n) for n in range(draws)], minlength=1500)
    assert np.abs(counts - expected * draws).max() <= 1.001 and not counts[expected == 0].any()


@pytest.mark.parametrize("settings", [{"temperature": 1e-300}, {"temperature": 1e300}, {"top_p": 1e-9}, {"min_p": 1}])
@pytest.mark.parametrize("fraction", [0, np.nextafter(1, 0)])
def test_extreme_settings_and_draws_never_pick_a_banned_token(monkeypatch, settings, fraction):
    logits = np.full(700, -np.inf, np.float32)
    logits[[300, 301]] = 30, 30
    monkeypatch.setattr(sampling, "_uniform", lambda *_: fraction)
    assert Sampler(Settings.parse(settings)).pick(logits, 0) in (300, 301)


def test_n_gives_the_answers_of_consecutive_seeds_and_computes_the_prompt_once(llama):
    llm = llama[1]()
    first, second = llm.generate([PROMPT, OTHER], 6, temperature=1, seed=[5, 9], n=3)
    assert llm.usage.shared_tokens == 2 * 32
    assert first == [llm.generate(PROMPT, 6, temperature=1, seed=seed) for seed in (5, 6, 7)]
    assert len({tuple(tokens) for tokens in second}) == 3
    assert [request.id for request in llm.submit(OTHER, 0, n=2, request_id="a")] == ["a-0", "a-1"]
    with pytest.raises(tg.OptionError, match="submit"):
        llm.stream(OTHER, n=2)


def test_logprobs_are_the_models_own_and_their_bytes_spell_the_text(llama, llm):
    request = llm.submit("asa é", 24, logprobs=3, temperature=2, repetition_penalty=1.5, seed=0, logit_bias={0: -99})
    parts = list(request)
    result = request.result()
    with torch.no_grad():
        logits = llama[0](torch.tensor([request.prompt_tokens + result.tokens[:-1]])).logits
    expected = logits[0, -24:].log_softmax(-1)
    for token, found, row in zip(result.tokens, result.logprobs, expected, strict=True):
        assert found.token == token and found.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert [x.token for x in found.top] == row.topk(3).indices.tolist()
        assert [x.logprob for x in found.top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    assert b"".join(x.bytes for x in result.logprobs).decode(errors="replace") == result.text
    assert result.text == llm.decode(result.tokens) == "".join(part.text for part in parts)
    assert [x for part in parts for x in part.logprobs] == result.logprobs
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]


def test_ids_can_be_answered_with_text_and_without_the_prefix_cache(llama):
    llm = llama[1]()
    tokens = llm.generate(PROMPT, 8)
    assert llm.generate(PROMPT, 8, detokenize=True, prefix_cache=False) == byte_tokenizer().decode(tokens)
    assert not llm.usage.shared_tokens


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"logits_callback": lambda tokens, _: 1 / (len(OTHER) + 2 - len(tokens)) and None}, ZeroDivisionError),
        ({"logits_callback": lambda *_: [][0], "num_beams": 2}, IndexError),
        ({"logits_callback": lambda _, logits: logits[:5]}, tg.OptionError),
        ({"logits_callback": lambda _, logits: logits.fill(np.nan)}, tg.NotFinite),
        ({"logit_bias": dict.fromkeys(range(300), -np.inf)}, tg.OptionError),
    ],
)
def test_a_failing_callback_fails_its_request_alone(llm, settings, error):
    expected = llm.generate(PROMPT, 8)
    lengths = []
    good = llm.submit(PROMPT, 8, logits_callback=lambda tokens, _: lengths.append(len(tokens)) or tokens.clear())
    with pytest.raises(error):
        llm.submit(OTHER, 8, **settings).result()
    assert good.result() == expected and lengths == list(range(40, 48)) and not llm.usage.pages_held


def test_an_interrupt_in_another_requests_callback_changes_no_answer(llm):
    settings = {"regex": "(asa |btb ){6}", "temperature": 1, "seed": 1, "frequency_penalty": 1, "logprobs": 1}
    expected = llm.generate("Say", **settings)
    calls = []

    def interrupt_every_other(*_):
        calls.append(None)
        if len(calls) % 2:
            raise KeyboardInterrupt

    request = llm.submit("Say", **settings)
    other = llm.submit(OTHER, logits_callback=interrupt_every_other)
    while not request.finish_reason:
        with pytest.raises(KeyboardInterrupt):
            llm.step()
        llm.step()
    other.cancel()
    assert request.result() == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 0},
        {"presence_penalty": float("nan")},
        {"frequency_penalty": "1"},
        {"min_p": 1.5},
        {"logit_bias": {300: 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: float("inf")}},
        {"logit_bias": [1]},
        {"min_new_tokens": -1},
        {"n": 0},
        {"n": 10**9},
        {"n": 2, "num_beams": 2},
        {"logprobs": 21},
        {"logprobs": 0, "num_beams": 2},
        {"logits_callback": 1},
        {"generation_config": "auto"},
        {"tool_choice": "required"},
    ],
)
def test_a_wrong_setting_is_named(llm, settings):
    with pytest.raises(tg.OptionError, match=next(iter(settings))):
        llm.submit(OTHER, **settings)


def test_the_models_defaults_are_saved_and_apply_only_on_request(tmp_path):
    model = build("llama")
    plain = answer(model, PROMPT, max_new_tokens=64)
    model.generation_config.update(
        repetition_penalty=1.4, suppress_tokens=[plain[1]], begin_suppress_tokens=[plain[0]], max_length=52
    )
    tg.LanguageModel(model).save(tmp_path / "model.tg")
    llm = tg.load(tmp_path / "model.tg")
    with warnings.catch_warnings(record=True, action="always") as caught:
        llm.logits(PROMPT)
        assert llm.generate(PROMPT, generation_config="model") == answer(model, PROMPT)
        own = tg.load(tmp_path / "model.tg", generation_config="model")
        overruled = {"max_new_tokens": 20, "repetition_penalty": 1.0}
        assert own.generate(PROMPT, **overruled) == answer(model, PROMPT, **overruled)
    assert not [x for x in caught if x.category is tg.TensorglassWarning]
    with pytest.warns(tg.TensorglassWarning, match="repetition_penalty, suppress_tokens") as caught:
        assert llm.generate([PROMPT, PROMPT]) == [plain, plain] == [llm.generate(PROMPT)] * 2
    assert len(caught) == 1


@pytest.mark.long
def test_a_model_that_samples_does_so_with_its_own_settings_and_wrong_ones_only_warn(llama):
    model = copy.deepcopy(llama[0])
    vars(model.generation_config).update(do_sample=True, temperature=1.5, min_p=0.1, top_p=7, suppress_tokens=[999])
    llm = tg.LanguageModel(model)
    with pytest.warns(tg.TensorglassWarning, match="top_p, suppress_tokens, which Tensorglass does not apply"):
        own = llm.generate(PROMPT, 12, seed=0, generation_config="model", top_k=None)
    assert own == llm.generate(PROMPT, 12, seed=0, temperature=1.5, top_k=50, min_p=0.1) != llm.generate(PROMPT, 12)
    assert llm.generate(PROMPT, 12, temperature=0, generation_config="model") == llm.generate(PROMPT, 12)


def test_the_command_passes_its_flags_on(llama, llm, tmp_path, capsys):
    def printed(*flags):
        assert main(["generate", str(llama[2]), "asa", "--raw", "-n", "20", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    settings = {"min_p": 0.2, "seed": 1, "repetition_penalty": 2, "frequency_penalty": -1, "logprobs": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    found = printed(*flags, "--logit-bias", "77=6")
    expected = llm.generate("asa", 20, logit_bias={77: 6}, **settings)
    assert found["text"] == expected.text and 77 in found["tokens"]
    assert found["logprobs"][3]["top"][1]["logprob"] == expected.logprobs[3].top[1].logprob
    (tmp_path / "schema.json").write_text('{"const": 7}')
    (tmp_path / "words.lark").write_text('start: "7"')
    for flag, value in (
        ("--json-schema", '{"const": 7}'),
        ("--json-schema", tmp_path / "schema.json"),
        ("--grammar", tmp_path / "words.lark"),
        ("--regex", "7"),
    ):
        assert printed(flag, str(value))["text"] == "7"
    assert main(["generate", str(llama[2]), "asa", "--json-schema", "{7"]) and "not JSON" in capsys.readouterr().err
