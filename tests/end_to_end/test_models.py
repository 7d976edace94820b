"""Whole Transformers models. Those from the hub are skipped where it can't be reached."""

import os
import runpy

import pytest
import torch
import transformers
from support.architectures import ARCHITECTURES, build
from support.helpers import LONG, assert_same, long_except, relative_error, run_python
from support.hub import skip_if_hub_is_unreachable
from support.paths import ROOT
from support.plan_checker import check_engine
from torch.export import Dim

import tensorglass as tg

YARDSTICK = runpy.run_path(str(ROOT / "benchmarks/yardstick/workloads.py"))
SMALL = {"vocab_size": 99, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 70}
CONFIGS = {
    "bert": transformers.BertConfig(**SMALL),
    "bert-written-out": transformers.BertConfig(**SMALL, attn_implementation="eager"),
    "llama": transformers.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False),
    "gpt2": transformers.GPT2Config(vocab_size=99, n_embd=48, n_layer=2, n_head=4, use_cache=False),
}


def batch(size, length):
    mask = torch.ones(size, length, dtype=torch.int64)
    mask[0, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(99, (size, length)), "attention_mask": mask}


@pytest.mark.parametrize("route", ["engine", "backend"])
@pytest.mark.parametrize("name", CONFIGS)
def test_small_models_by_keyword_with_their_own_output_class(name, route, dynamo):
    model, inputs = transformers.AutoModel.from_config(CONFIGS[name]).eval(), batch(2, 19)
    compiled = (
        tg.compile(model, (), inputs, strict=True) if route == "engine" else dynamo(model, options={"strict": True})
    )
    got, want = compiled(**inputs), model(**inputs)
    assert type(got) is type(want)
    assert_same(dict(got), dict(want), 1e-4)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_one_engine_for_every_batch_and_length(name):
    model, sizes = transformers.AutoModel.from_config(CONFIGS[name]).eval(), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    engine = tg.compile(model, (), batch(2, 19), dict.fromkeys(batch(1, 1), sizes), strict=True)
    for inputs in (batch(1, 1), batch(3, 7), batch(1, 200)):
        assert_same(engine(**inputs)[0], model(**inputs)[0], 1e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
        pytest.param("google-bert/bert-base-uncased", "AutoModel", marks=pytest.mark.long),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", marks=pytest.mark.long),
    ],
)
def test_downloaded_models(name, head):
    with skip_if_hub_is_unreachable():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = getattr(transformers, head).from_pretrained(name, dtype=torch.float32)
    inputs = tokenizer(["Glass is a liquid that has forgotten how to flow, or so the story goes."], return_tensors="pt")
    got, want = tg.compile(model, (), inputs, strict=True)(**inputs), model(**inputs)
    assert relative_error(got[0], want[0]) < 1e-4
    if "past_key_values" in want:
        assert relative_error(got.past_key_values.layers[-1].keys, want.past_key_values.layers[-1].keys) < 1e-4


@pytest.mark.long
def test_the_demo_says_when_the_hub_is_out_of_reach(tmp_path):
    demo = ROOT / "examples" / "embed_sentences.py"
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    offline["OMP_NUM_THREADS"] = "1"  # The demo times 75 eager calls, which crawl if their threads lack free cores.
    printed = run_python(f"import runpy; runpy.run_path({str(demo)!r}, run_name='__main__')", env=offline)
    assert "hub can't be reached" in printed and "Compile time" in printed and "Speed-up" in printed
    assert float(printed.split("Agreement with PyTorch")[1].split()[0]) < 1e-4


@pytest.mark.parametrize("name", long_except(ARCHITECTURES, "t5", "dinov2", "regnet", "wav2vec2"))
def test_architectures(name):
    model, inputs = build(name)
    engine = tg.compile(model, (), inputs, strict=True)
    assert relative_error(engine(**inputs)[0], model(**inputs)[0]) < 1e-4
    assert check_engine(engine) == engine.report.lower_bound_bytes


@pytest.mark.hub
@pytest.mark.skipif(not LONG, reason="it downloads a gigabyte of models, so `make test-long` runs it")
@pytest.mark.parametrize("name", YARDSTICK["WORKLOADS"])
@pytest.mark.long
def test_the_yardsticks_workloads(name):
    with skip_if_hub_is_unreachable():
        model, inputs = YARDSTICK["build"](name)
    engine = tg.compile(model, inputs, strict=True)
    assert relative_error(engine(*inputs), model(*inputs)) < 1e-4
    assert engine.report.arena_bytes <= 1.05 * check_engine(engine) == 1.05 * engine.report.lower_bound_bytes
