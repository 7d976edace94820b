import json
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.helpers import assert_same, long_except, relative_error, run_python
from support.language_models import (
    CONFIGS,
    DISTILGPT2,
    SMOLLM2,
    TEXTS,
    VOCABULARY,
    build,
    byte_tokenizer,
    greedy,
    pretrained,
    prompts_of,
)
from support.paths import ROOT

import tensorglass as tg
from tensorglass.cli.main import main
from tensorglass.events.events import Kind
from tensorglass.program.program import Storage


@pytest.mark.parametrize("kind", long_except(CONFIGS, "mistral"))
def test_greedy_output_is_that_of_transformers_alone_and_in_a_batch(kind):
    model, prompts = build(kind), prompts_of(1, 16, 37, 150)
    before = model.config._attn_implementation
    llm = tg.LanguageModel(model, strict=True, max_batch_tokens=40)
    expected = [greedy(model, prompt, 64) for prompt in prompts]
    assert llm.generate(prompts) == expected and model.config._attn_implementation == before
    assert llm.generate(prompts[2]) == expected[2] and llm.usage.pages_held == 0
    assert_same(torch.from_numpy(llm.logits(prompts[3])), model(torch.tensor(prompts[3:])).logits[0], 1e-4)


@pytest.mark.hub
@pytest.mark.long
@pytest.mark.parametrize("name", [DISTILGPT2, SMOLLM2])
def test_real_models_say_what_transformers_says(name):
    model, tokenizer = pretrained(name)
    llm, prompts = tg.LanguageModel(model, strict=True), tokenizer(TEXTS).input_ids
    expected = [greedy(model, prompt, 64) for prompt in prompts]
    assert [llm.generate(prompt) for prompt in prompts] == expected == llm.generate(prompts)
    assert llm.generate(TEXTS) == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("bert", {}, "not causal"),
        ("rwkv", {"context_length": 64}, "neither keys and values nor a state"),
    ],
)
def test_an_architecture_that_can_not_be_paged_is_refused(kind, changes, reason):
    with pytest.raises(tg.CaptureError, match=f"can't be a LanguageModel.*{reason}"):
        tg.LanguageModel(build(kind, **changes))


def test_a_model_whose_tokens_meet_outside_attention_is_refused():
    model = build("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, y: y.cumsum(1))
    with pytest.raises(tg.CaptureError, match="meet in some other way"):
        tg.LanguageModel(model)


@pytest.mark.parametrize("target", long_except(["cpu:avx512", "cpu:avx2", "cpu:neon", "cpu:generic"], "cpu:avx2"))
def test_each_sets_kernels_stay_in_their_buffers(target):
    model, prompts = build("mistral", num_hidden_layers=1), prompts_of(70, 3)
    llm = tg.LanguageModel(model, target=target, guard="overflow", cache_bytes=1 << 16)
    assert llm.generate(prompts, 5) == [greedy(model, prompt, 5) for prompt in prompts]


def test_the_cache_is_updated_in_place_by_kernels_that_the_layers_share(llama):
    llm = llama[1](cache_bytes=1 << 20)
    program = llm._engine._core.specializations.runner.program
    caches = [n for n in program.inputs if program.buffers[n].name in ("keys", "values")]
    others = [x for n, x in enumerate(program.buffers) if n not in caches and x.storage is not Storage.WEIGHT]
    assert not [x for x in others if x.type in [program.buffers[n].type for n in caches]]
    writers = [step.symbol for step in program.steps if step.buffers[0] in caches]
    assert len(writers) == 6 and len(set(writers)) == 2
    assert (1 << 20) - llm.usage.page_bytes < llm.usage.pages * llm.usage.page_bytes <= 1 << 20


def test_a_common_prefix_is_computed_once(llama):
    model, llm = llama[0], llama[1]()
    (prefix,) = prompts_of(100)
    prompts = [prefix + [n] * 3 for n in range(4)]
    requests = [llm.submit(prompt, max_new_tokens=6) for prompt in prompts]
    assert llm.step() and llm.usage.shared_tokens == 3 * 96 and llm.usage.pages_held == 6 + 4
    assert [x.result() for x in requests] == [greedy(model, prompt, 6) for prompt in prompts]
    assert llm.generate(prefix[:96], 6) == greedy(model, prefix[:96], 6) and llm.usage.shared_tokens == 3 * 96 + 80


def test_when_pages_run_out_requests_wait_and_none_is_lost(llama):
    roomy, prompts, settings = llama[1](), prompts_of(*range(5, 60, 5)), {"temperature": 1, "seed": [*range(11)]}
    tight = llama[1](cache_bytes=7 * roomy.usage.page_bytes, max_batch_tokens=9)
    assert tight.generate(prompts, 50, **settings) == roomy.generate(prompts, 50, **settings)
    assert tight.usage.preemptions and tight.usage.pages_held == 0
    assert np.array_equal(tight.logits(prompts[-1]), roomy.logits(prompts[-1]))
    with pytest.raises(tg.InputError, match=r"113 tokens.*cache_bytes.* 112"):
        tight.generate(prompts_of(113))


def test_requests_join_and_leave_between_iterations(llama):
    (model, llm), (short, long) = (llama[0], llama[1](max_batch_tokens=32)), prompts_of(4, 90)
    with llm.record() as recording:
        first = llm.submit(short, max_new_tokens=20)
        llm.step()
        second, third = llm.submit(long, request_id="long", max_new_tokens=2), llm.submit(short, request_id="never")
        third.cancel()
        assert list(second) == greedy(model, long, 2)
        first.cancel()
        assert not llm.step()
    assert [x.request_ids for x in recording] == [(0,), *[(0, "long")] * 4]
    assert [len(x["tokens"]) for x in recording] == [4, 32, 32, 29, 2] and "keys" not in recording[0]
    assert (first.finish_reason, first.result(), third.result()) == ("cancelled", greedy(model, short, 5), [])
    assert llm.usage.pages_held == 0


def test_threads_share_the_batches(llama):
    llm, prompts, start = llama[1](), prompts_of(*range(3, 11)), threading.Barrier(8)

    def stream(prompt):
        start.wait()
        return list(llm.stream(prompt, max_new_tokens=30))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(stream, prompts)) == llm.generate(prompts, 30)
    next(pieces := llm.stream(prompts[0]))
    pieces.close()
    assert llm.usage.pages_held == 0 and not llm.step()


def test_an_interrupted_iteration_loses_nothing(llama, monkeypatch):
    llm, prompts = llama[1](), prompts_of(40, 40)
    requests = [llm.submit(prompt, max_new_tokens=4) for prompt in prompts]

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tg.Engine, "__call__", interrupt)
        llm.step()
    assert [x.result() for x in requests] == [greedy(llama[0], prompt, 4) for prompt in prompts]


@pytest.mark.parametrize("check_finite", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_request_that_makes_nan_fails_alone(check_finite):
    model = build("qwen2", num_hidden_layers=1)
    model.model.embed_tokens.weight[7] = torch.nan
    llm = tg.LanguageModel(model, check_finite=check_finite)
    bad, good = llm.submit([7] * 20), llm.submit([1, 2], max_new_tokens=20)
    assert good.result() == greedy(model, [1, 2], 20)  # It takes over the page that the other one filled with NaN.
    with pytest.raises(tg.NotFinite, match="embed_tokens" if check_finite else "request 0"):
        bad.result()


def test_dumps_and_profiles_pick_out_a_request(llama, tmp_path):
    (model, llm), prompts = (llama[0], llama[1]()), prompts_of(5, 9)
    llm.generate([1], 2)
    with llm.dump(tmp_path, ["model.layers.1.mlp", "output"]), tg.profile() as profile:
        llm.generate(prompts, 2)
    first, seen = tg.load_dumps(tmp_path)[0], []
    with model.model.layers[1].mlp.register_forward_hook(lambda module, args, y: seen.append(y)):
        logits = model(torch.tensor(prompts[1:])).logits
    own = first.for_request(2)
    assert (first.number, first.request_ids) == (2, (1, 2))
    assert_same([torch.from_numpy(own[x]) for x in ("model.layers.1.mlp", "output")], [seen[0], logits[:, -1]], 1e-4)
    calls = [x.details for x in profile.events if x.kind is Kind.CALL]
    assert [(x["iteration"], x["request_ids"]) for x in calls] == [(2, [1, 2]), (3, [1, 2])]
    with pytest.raises(tg.UnknownKey, match="not 9"):
        first.for_request(9)


def test_text_chat_and_stop_strings(llama):
    llm, tokenizer = llama[1](), byte_tokenizer()
    ids = llm.generate(tokenizer("naïve").input_ids)
    text = tokenizer.decode(ids, skip_special_tokens=True)
    assert llm.generate("naïve") == text == "".join(llm.stream("naïve")) and llm.generate([]) == []
    stop = text[11:14]
    request = llm.submit("naïve", stop=stop)
    assert "".join(request) == text[: text.index(stop)] and request.finish_reason == "stop"
    assert llm.generate(tokenizer("naïve").input_ids, stop_tokens=[ids[9]]) == ids[: ids.index(ids[9]) + 1]
    chat = [{"role": "user", "content": "{{ 1 + 1 }} ☃"}]
    assert llm.submit(chat).prompt_tokens == tokenizer.apply_chat_template(chat)["input_ids"]
    with pytest.raises(tg.InputError, match="no tools"):
        llm.generate([{"role": "tool", "content": ""}])


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([1] * 257, {}, "257 tokens.*256"),
        ("a" * 10**7, {}, "10,000,000 characters"),
        ([[1], []], {}, "no tokens"),
        ([1, VOCABULARY], {}, "Token 1 .* 299"),
        ([1.5], {}, "Token 0"),
        ("\ud800", {}, "Unicode"),
        (None, {}, "not a NoneType"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"topk": 3}, "Did you mean 'top_k'"),
        ([1], {"max_length": 3}, "Did you mean 'max_new_tokens'"),
        ([1], {"stop": [""]}, "stop"),
        ([1], {"seed": [1, 2]}, "2 seeds"),
    ],
    ids=range(13),
)
def test_a_bad_request_is_refused_and_nothing_is_queued(llama, prompt, settings, message):
    llm = llama[1]()
    with pytest.raises(tg.TensorglassError, match=message):
        llm.generate(prompt, **settings)
    assert not llm.step()


def test_generation_ends_at_the_context_length(llama):
    assert [len(x) for x in llama[1]().generate(prompts_of(250, 256))] == [6, 0]


def test_a_loaded_model_needs_no_pytorch(llama):
    chat = [{"role": "user", "content": "hello"}]
    printed = run_python(f"""
        import json, sys
        sys.modules.update(torch=None, transformers=None)
        import tensorglass as tg
        for trust_code in True, False:
            print(json.dumps(tg.LanguageModel.load({str(llama[2])!r}, trust_code).generate({chat})))
    """)
    assert [json.loads(line) for line in printed.splitlines()] == [llama[1]().generate(chat)] * 2


def test_the_command_streams_and_reports(llama, capsys):
    assert main(["generate", str(llama[2]), "hello", "--raw", "-n", "9", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == llama[1]().generate("hello", 9)
    assert main(["generate", str(llama[2]), "hello", "-n", "9"]) == 0
    printed = capsys.readouterr()
    assert printed.out.strip() and "Answer: 9 tokens" in printed.err
    assert main(["generate", str(llama[2]), "hello", "--top-p", "7"]) == 1 and "top_p" in capsys.readouterr().err


@pytest.mark.long
def test_weights_that_fit_bfloat16_take_half_the_bytes_and_change_no_bit(tmp_path):
    model, (prompt,) = build("llama").bfloat16().float(), prompts_of(30)
    narrow = tg.LanguageModel(model)
    narrow.save(tmp_path / "a.tg")
    for x in model.parameters():
        x.view(-1)[0] *= 1 + 2**-20 * (x.dim() == 2)
    assert narrow.report.weight_bytes < 0.55 * tg.LanguageModel(model).report.weight_bytes
    logits = narrow.logits(prompt)
    assert_same(torch.from_numpy(logits), model(torch.tensor([prompt])).logits[0], 1e-4)
    assert np.array_equal(tg.load(tmp_path / "a.tg", trust_code=False).logits(prompt), logits)


@pytest.mark.parametrize(
    ("precision", "share", "error"),
    [
        pytest.param("bfloat16", 0.55, 0.03, marks=pytest.mark.long),
        ("int8", 0.4, 0.06),
        pytest.param("int4", 0.3, 0.6, marks=pytest.mark.long),
    ],
)
def test_lower_precisions_shrink_and_survive_a_rebuild(precision, share, error, tmp_path):
    model, (prompt,) = build("qwen2"), prompts_of(40)
    llm = tg.LanguageModel(model, precision)
    assert llm.cache_dtype == ("float32" if precision == "bfloat16" else "float16")
    logits = torch.from_numpy(llm.logits(prompt))
    assert 0 < relative_error(logits, model(torch.tensor([prompt])).logits[0]) < error
    table = model.model.embed_tokens.weight.nbytes
    assert llm.report.weight_bytes - table < share * (sum(x.nbytes for x in model.parameters()) - table)
    llm.save(tmp_path / "a.tg")
    # Whether bfloat16 rounds activations depends on the target, so the rebuild is held to a fresh build for its own.
    rebuilt = tg.load(tmp_path / "a.tg", target="cpu:generic").logits(prompt)
    fresh = tg.LanguageModel(model, precision, target="cpu:generic").logits(prompt)
    assert relative_error(torch.from_numpy(rebuilt), torch.from_numpy(fresh)) < error / 10
    if precision != "bfloat16":
        assert relative_error(torch.from_numpy(rebuilt), logits) < error / 10


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.5}),
        ("bloom", {}),
        pytest.param("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2}, marks=pytest.mark.long),
    ],
)
def test_soft_caps_sinks_and_alibi_modify_the_scores(kind, changes):
    model = build(kind, num_hidden_layers=1, head_dim=16, **changes)
    (prompt,) = prompts_of(45)
    logits = torch.from_numpy(tg.LanguageModel(model).logits(prompt))
    model.set_attn_implementation("eager")  # The fused one leaves out soft caps.
    assert_same(logits, model(torch.tensor([prompt])).logits[0], 1e-4)


def test_a_window_counts_only_if_the_model_uses_it():
    model, (prompt,) = build("llama", sliding_window=8, num_hidden_layers=1), prompts_of(45)
    assert_same(torch.from_numpy(tg.LanguageModel(model).logits(prompt)), model(torch.tensor([prompt])).logits[0], 1e-4)


def test_a_model_that_counts_its_own_tokens_is_refused():
    model = build("llama", num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda module, args, y: y * (1 + torch.arange(y.shape[1]) // 99)[:, None])
    with pytest.raises(tg.CaptureError, match="position_ids"):
        tg.LanguageModel(model)


def test_a_checkpoint_without_a_head_is_refused(tmp_path):
    build("qwen2").model.save_pretrained(tmp_path)
    with pytest.raises(tg.FileError, match="lm_head"):
        tg.LanguageModel(tmp_path)


def test_ids_are_unique_and_cancelling_keeps_the_text_that_was_held_back(llama):
    llm = llama[1]()
    text = llm.generate("abc", 9)
    request = llm.submit("abc", request_id=1, stop=text + "never")
    with pytest.raises(tg.OptionError, match="request 1 has not finished"):
        llm.submit("abc", request_id=1)
    assert llm.submit("abc", 9).id == 2
    while len(request.tokens) < 9:
        llm.step()
    request.cancel()
    assert request.result() == text.rstrip("\N{REPLACEMENT CHARACTER}")


@pytest.mark.parametrize("trust_code", [True, False])
@pytest.mark.parametrize("path", sorted((ROOT / "tests/fixtures").glob("language-*.tg")), ids=lambda path: path.name)
def test_every_formats_language_model_still_opens(path, trust_code):
    model, llm = runpy.run_path(str(ROOT / "tools/engine_fixture.py"))["language_model"](), tg.load(path, trust_code)
    assert relative_error(torch.from_numpy(llm.logits("bad")), model(torch.tensor([[1, 0, 3]])).logits[0]) < 0.02
    assert len(llm.generate("bad")) == 5
