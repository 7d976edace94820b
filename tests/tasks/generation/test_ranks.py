import contextlib
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from support.language_models import DISTILGPT2, SMOLLM2, TEXTS, build, greedy, pretrained
from support.paths import ROOT

import tensorglass as tg
from tensorglass.events.events import Kind


def run_ranks(count, *arguments, awaited=None):
    """With the variables that torchrun sets. It is not used itself, since it would end the survivors of a failure."""
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(spare.getsockname()[1]), "WORLD_SIZE": str(count)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "LOCAL_WORLD_SIZE": str(count)}
    command = [sys.executable, "-m", "support.on_ranks", *arguments]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(count):
            environment = os.environ | shared | {"RANK": str(rank), "OMP_NUM_THREADS": "1"}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, cwd=ROOT / "tests")))
            stack.callback(ranks[-1].kill)
        for process in ranks[:awaited]:
            assert process.wait(400) == 0


@pytest.mark.long
def test_tensor_parallel_ranks_have_their_own_dumps_and_one_timeline(tmp_path):
    run_ranks(2, "tensor", tmp_path)
    first, second = (x.for_request(0) for x in tg.load_dumps(tmp_path / "gpt2"))
    inner, whole = "transformer.h.0.mlp.c_fc", "transformer.h.0.mlp"
    assert first[inner].shape == (1, 3, 128) and not np.allclose(first[inner], second[inner])
    assert np.array_equal(first[whole], second[whole])
    parts = [tg.load_profile(tmp_path / f"gpt2{rank}.json") for rank in range(2)]
    for suffix in "json", "xplane.pb":
        merged = tg.load_profile(tg.merge_profiles(parts).save(tmp_path / f"merged.{suffix}"))
        assert len(merged.events) == sum(len(x.events) for x in parts) and "all_reduce" in merged.table("operator")
    # No rank can finish a sum before the other has begun it.
    sums = [[x for x in merged.events if x.kind is Kind.COPY and x.details["rank"] == rank] for rank in range(2)]
    assert sums[0] and all(max(a.start, b.start) < min(a.end, b.end) + 10**6 for a, b in zip(*sums, strict=True))


@pytest.mark.long
def test_tensor_parallel_ranks_each_keep_a_slice_of_every_expert(tmp_path):
    run_ranks(2, "experts", tmp_path)


@pytest.mark.long
def test_ranks_split_a_model_with_recurrent_layers(tmp_path):
    run_ranks(2, "recurrent", tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("count", [2, 4])
def test_a_pipeline_of_whole_or_split_layers(tmp_path, count):
    run_ranks(count, "pipeline", tmp_path)
    layers = [{name.split(".")[2] for name in x} for x in tg.load_dumps(tmp_path / "qwen2")]
    assert layers[0] == {"0", "1"} and layers[-1] == {"2", "3"} and len(layers) == count


@pytest.mark.hub
@pytest.mark.parametrize(("name", "split"), [(DISTILGPT2, "tensor_parallel"), (SMOLLM2, "pipeline_parallel")])
@pytest.mark.long
def test_real_models_say_the_same_on_two_ranks(tmp_path, name, split):
    model, tokenizer = pretrained(name)
    prompts = tokenizer(TEXTS).input_ids
    (tmp_path / "prompts.json").write_text(json.dumps(prompts))
    run_ranks(2, "real_model", tmp_path, name, split)
    expected = [greedy(model, prompt, 64) for prompt in prompts]
    assert [json.loads((tmp_path / f"made{rank}.json").read_text()) for rank in range(2)] == [expected] * 2
    first, second = tg.load_dumps(tmp_path / "dumps")
    own = [name for name in first if name.endswith(("c_fc", "up_proj"))]
    assert own and second and not any(np.array_equal(first[name], second.get(name)) for name in own)


@pytest.mark.long
def test_collectives_are_library_steps(tmp_path):
    run_ranks(2, "backend", tmp_path)
    engine = tg.load(tmp_path / "exchange0.tg")
    assert len(engine.report.library_steps) == 2 and not engine.report.fallbacks
    with pytest.raises(tg.RankFailure, match="process groups"):
        engine(np.zeros((4, 16), np.float32))


@pytest.mark.parametrize("fate", ["killed", "stuck"])
@pytest.mark.long
def test_when_a_rank_is_lost_the_other_raises(tmp_path, fate):
    run_ranks(2, "lose_a_rank", tmp_path, fate, awaited=1)


@pytest.mark.parametrize("split", ["pipeline_parallel", "tensor_parallel"])
@pytest.mark.long
def test_ranks_go_on_after_one_has_met_an_error_an_interrupt_or_a_fork(tmp_path, split):
    run_ranks(2, "recover", tmp_path, split)


@pytest.mark.long
def test_ranks_agree_on_what_only_the_last_one_samples(tmp_path):
    run_ranks(2, "sample", tmp_path, "pipeline_parallel")


def test_too_few_ranks_is_a_clear_error():
    with pytest.raises(tg.OptionError, match=r"need 2 ranks.*torchrun"):
        tg.LanguageModel(build("gpt2"), tensor_parallel=2)
