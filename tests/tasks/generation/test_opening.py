"""Which models are accepted, and the tokenizer and context length that they get."""

import json
import sys

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers
from support.helpers import run_python
from support.language_models import build, greedy, make_tokenizer, prompts_of

import tensorglass as tg


def tiny(seed=0, **changes):
    model = build("gpt2", **{"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 400} | changes)
    model.transformer.wte.weight.data += seed
    return model


def save(folder, model, family=None):
    model.save_pretrained(folder)
    if family:
        make_tokenizer(family).save_pretrained(folder)


def tokenizes_as(llm, family):
    return llm.submit("an end", 0).prompt_tokens == make_tokenizer(family)("an end").input_ids


def load(name, **where):
    return transformers.AutoModelForCausalLM.from_pretrained(name, **where)


def test_a_model_from_a_subfolder_gets_that_folders_tokenizer(tmp_path):
    save(tmp_path, tiny(0), "gpt2")
    save(tmp_path / "runs/own", tiny(1), "llama")
    save(tmp_path / "inherits", tiny(2))
    assert tokenizes_as(tg.LanguageModel(load(tmp_path, subfolder="runs/own")), "llama")
    assert tokenizes_as(tg.LanguageModel(load(tmp_path, subfolder="inherits", dtype=torch.bfloat16)), "gpt2")
    assert tokenizes_as(tg.LanguageModel(load(tmp_path)), "gpt2")


def test_a_model_that_may_come_from_either_of_two_folders_asks_for_its_tokenizer(tmp_path):
    save(tmp_path, tiny(), "gpt2")
    save(tmp_path / "other", tiny(), "llama")
    with pytest.warns(tg.TensorglassWarning, match="different tokenizers.*tokenizer="):
        llm = tg.LanguageModel(load(tmp_path, subfolder="other", dtype=torch.bfloat16))
    with pytest.raises(tg.InputError, match="no tokenizer"):
        llm.generate("an end")
    assert tokenizes_as(tg.LanguageModel(tmp_path), "gpt2")


@pytest.mark.long
def test_a_model_at_a_revision_gets_that_revisions_tokenizer(tmp_path):
    """The folder is laid out as the hub's cache is."""
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, (branch, family) in enumerate([("main", "gpt2"), ("old", "llama")]):
        (repository / "refs" / branch).write_text(str(seed) * 40)
        save(repository / "snapshots" / (str(seed) * 40), tiny(seed), family)
    printed = run_python(f"""
        import os
        os.environ.update(HF_HUB_CACHE={str(tmp_path)!r}, HF_HUB_OFFLINE="1")
        import transformers, tensorglass as tg
        for revision in "main", "old":
            model = transformers.AutoModelForCausalLM.from_pretrained("someone/tiny", revision=revision)
            print(tg.LanguageModel(model).submit("an end", 0).prompt_tokens)
    """)
    expected = [make_tokenizer(family)("an end").input_ids for family in ("gpt2", "llama")]
    assert [json.loads(line) for line in printed.splitlines()] == expected


def save_in_cache(cache, branch, model, family=None):
    """Save one branch of "someone/tiny" as the hub's cache lays it out."""
    repository = cache / "models--someone--tiny"
    commit = branch.encode().hex().ljust(40, "0")
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / branch).write_text(commit)
    save(repository / "snapshots" / commit, model, family)


@pytest.fixture
def default_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "default"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "default"


lists_mapped_files = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists a process's mapped files.")


@lists_mapped_files
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_from_another_cache_gets_the_tokenizer_there(dtype, default_cache, tmp_path):
    save_in_cache(default_cache, "main", tiny().to(dtype), "gpt2")
    save_in_cache(tmp_path / "own", "old", tiny().to(dtype), "llama")
    model = load("someone/tiny", revision="old", cache_dir=tmp_path / "own")
    assert tokenizes_as(tg.LanguageModel(model), "llama")


def test_a_model_from_another_cache_finds_its_tokenizer_in_the_default_one(default_cache, tmp_path):
    save_in_cache(default_cache, "main", tiny(), "gpt2")
    save_in_cache(tmp_path / "own", "main", tiny())
    assert tokenizes_as(tg.LanguageModel(load("someone/tiny", cache_dir=tmp_path / "own")), "gpt2")


def test_a_converted_model_with_other_weights_than_the_cached_ones_asks_for_its_tokenizer(default_cache, tmp_path):
    save_in_cache(default_cache, "main", tiny(0), "gpt2")
    save_in_cache(tmp_path / "own", "old", tiny(1), "llama")
    model = load("someone/tiny", revision="old", cache_dir=tmp_path / "own", dtype=torch.bfloat16)
    with pytest.warns(tg.TensorglassWarning, match="may not be.*tokenizer="):
        tg.LanguageModel(model)


@lists_mapped_files
@pytest.mark.filterwarnings("error::tensorglass.TensorglassWarning")
def test_a_model_that_was_trained_after_loading_gets_its_revisions_tokenizer(default_cache):
    save_in_cache(default_cache, "main", tiny(), "gpt2")
    save_in_cache(default_cache, "old", tiny(), "llama")
    model = load("someone/tiny", revision="old")
    model.transformer.wte.weight.data += 1
    assert tokenizes_as(tg.LanguageModel(model), "llama")


def test_tokenizers_that_differ_only_in_truncation_count_as_one(tmp_path):
    """A tokenizer saves the settings of its last call, so those of a training run's checkpoints often differ."""
    save(tmp_path, tiny(), "gpt2")
    save(tmp_path / "checkpoint-1", tiny())
    used = make_tokenizer("gpt2")
    used("an end", truncation=True, max_length=4)
    used.save_pretrained(tmp_path / "checkpoint-1")
    assert tokenizes_as(tg.LanguageModel(load(tmp_path, dtype=torch.bfloat16)), "gpt2")


def test_a_model_that_matches_no_checkpoint_gets_the_default_tokenizer_with_a_warning(tmp_path):
    save(tmp_path, tiny(vocab_size=390), "gpt2")
    model = load(tmp_path)
    model.resize_token_embeddings(400, mean_resizing=False)
    with pytest.warns(tg.TensorglassWarning, match="may not be"):
        assert tokenizes_as(tg.LanguageModel(model), "gpt2")


def test_a_tokenizer_with_no_fast_backend_is_not_dropped_in_silence(tmp_path):
    save(tmp_path, tiny())
    slow = transformers.ByT5Tokenizer()
    slow.save_pretrained(tmp_path)
    with pytest.warns(tg.TensorglassWarning, match="ByT5Tokenizer.*no fast backend"):
        tg.LanguageModel(tmp_path)
    for given in slow, tmp_path:
        with pytest.raises(tg.OptionError, match="no fast backend"):
            tg.LanguageModel(tiny(), tokenizer=given)


def test_a_checkpoint_with_code_of_its_own_is_refused_without_a_question(tmp_path, monkeypatch):
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "n")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model", "AutoTokenizer": ["own.Words", None]}
    for name in "config.json", "tokenizer_config.json":
        (tmp_path / name).write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(tg.FileError, match="custom code"):
        tg.LanguageModel(tmp_path)
    with pytest.raises(tg.FileError, match="custom code"):
        tg.LanguageModel(tiny(), tokenizer=tmp_path)
    assert not questions


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}, 40),
        ({"rope_type": "linear", "factor": 2.5}, 100),
    ],
    ids=["yarn", "already extended", "linear"],
)
def test_rope_scaling_extends_the_context(rope, expected):
    model = build("llama", num_hidden_layers=1, max_position_embeddings=40, rope_parameters=rope | {"rope_theta": 1e4})
    llm = tg.LanguageModel(model)
    (prompt,) = prompts_of(expected - 6)
    assert llm.context_length == expected and llm.generate(prompt) == greedy(model, prompt, 6)


@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "embed_tokens"], init_lora_weights=False),
        pytest.param(
            peft.LoraConfig(use_dora=True, modules_to_save=["embed_tokens", "lm_head"], init_lora_weights=False),
            marks=pytest.mark.long,
        ),
        pytest.param(peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False), marks=pytest.mark.long),
    ],
    ids=["lora", "dora", "ia3"],
)
def test_a_peft_model_answers_with_its_adapter_and_keeps_it(adapter):
    (prompt,) = prompts_of(9)
    base = build("qwen2", num_hidden_layers=1)
    without = greedy(base, prompt, 8)
    model = peft.get_peft_model(base, adapter).eval()
    assert tg.LanguageModel(model).generate(prompt, 8) == greedy(model, prompt, 8) != without
    with model.disable_adapter():
        assert greedy(model, prompt, 8) == without


@pytest.mark.parametrize(
    "adapter",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[7]),
    ],
    ids=["prompt tuning", "activated lora"],
)
def test_an_adapter_that_works_outside_the_models_layers_is_refused(adapter):
    with pytest.raises(tg.CaptureError, match="its adapter"):
        tg.LanguageModel(peft.get_peft_model(build("qwen2", num_hidden_layers=1), adapter))


@pytest.mark.long
def test_an_adapters_folder_has_its_own_tokenizer_or_else_its_base_models(tmp_path):
    save(tmp_path / "base", tiny(), "gpt2")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(load(tmp_path / "base"), adapter).eval()
    save(tmp_path / "bare", model)
    save(tmp_path / "own", model, "llama")
    for given, family in (model, "gpt2"), (tmp_path / "bare", "gpt2"), (tmp_path / "own", "llama"):
        llm = tg.LanguageModel(given)
        assert tokenizes_as(llm, family) and llm.generate([1, 2], 4) == greedy(model, [1, 2], 4)


def test_neither_autocast_nor_the_wrapper_of_torch_compile_changes_the_model():
    model = tiny()
    with torch.autocast("cpu", torch.bfloat16):
        logits = tg.LanguageModel(torch.compile(model)).logits([1, 2, 3])
    assert (logits == tg.LanguageModel(model).logits([1, 2, 3])).all()


def test_half_of_a_speech_model_is_not_taken_for_a_language_model(tmp_path):
    sizes = {"d_model": 8, "vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    for half in "encoder", "decoder":
        sizes |= {f"{half}_layers": 1, f"{half}_attention_heads": 1, f"{half}_ffn_dim": 8}
    config = transformers.AutoConfig.for_model("whisper", decoder_start_token_id=1, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(tg.CaptureError, match="encoder"):
        tg.LanguageModel(tmp_path)
    with pytest.raises(tg.CaptureError, match="speech"):
        tg.LanguageModel(load(tmp_path))
