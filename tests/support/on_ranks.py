"""What each rank runs for test_ranks.py: `python -m support.on_ranks SCENARIO FOLDER`."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import parallel

import tensorglass as tg
from support.encoder_decoders import answer
from support.families import family
from support.helpers import assert_same, relative_error
from support.language_models import build, byte_tokenizer, greedy, prompts_of

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def check_split(model, folder, name, **split):
    prompts = prompts_of(3, 40)
    llm = tg.LanguageModel(model, strict=True, max_batch_tokens=32, **split)
    expected = [greedy(model, prompt, 20) for prompt in prompts]
    with llm.dump(folder / name, "*.mlp*", iterations=range(1)), tg.profile() as profile:
        assert llm.generate(prompts, 20) == expected
    profile.save(folder / f"{name}{RANK}.json")
    assert_same(torch.from_numpy(llm.logits(prompts[1])), model(torch.tensor(prompts[1:])).logits[0], 1e-4)
    assert llm.report.weight_bytes < 0.7 * sum(x.nbytes for x in model.parameters())
    llm.save(folder / f"{name}.tg")
    assert tg.load(folder / f"{name}.tg", trust_code=name == "gpt2").generate(prompts, 20) == expected
    assert llm.generate(prompts[1], 9, num_beams=3) == answer(model, prompts[1], max_new_tokens=9, num_beams=3)
    drawn = [None] * RANKS
    dist.all_gather_object(drawn, llm.generate(prompts, 9, temperature=1))
    assert drawn[0] == drawn[-1]
    return llm


def tensor(folder):
    llm = check_split(build("gpt2"), folder, "gpt2", tensor_parallel=2)
    assert len(llm.report.library_steps) == 3 * 2 + 3 and llm.usage.page_bytes == 3 * 16 * 64 * 4
    with pytest.raises(tg.RankFailure, match="different requests"):
        llm.generate([1] * (RANK + 1))
    with pytest.raises(tg.RankFailure, match="different requests"):
        llm.generate([1], temperature=RANK)
    model = build("llama", num_hidden_layers=1)
    with pytest.raises(tg.RankFailure, match="different models"):
        tg.LanguageModel(model, ("int4", "int8")[RANK], tensor_parallel=2)
    split, whole = (tg.LanguageModel(model, "int4", tensor_parallel=n, deny=["aten.silu"]) for n in (2, 1))
    assert relative_error(*(torch.from_numpy(x.logits([1, 2, 3])) for x in (split, whole))) < 1e-3
    check_split(build("mistral"), folder, "mistral", tensor_parallel=2)  # Its three groups of heads split unevenly.


def experts(folder):
    model = build("mixtral", num_hidden_layers=1, num_local_experts=5, intermediate_size=160)
    check_split(model, folder, "mixtral", tensor_parallel=2)


def pipeline(folder):
    check_split(build("qwen2", num_hidden_layers=4), folder, "qwen2", pipeline_parallel=2, tensor_parallel=RANKS // 2)


def recurrent(folder):
    """The pipeline's first stage has no attention, and its second no state."""
    model, prompts = family("qwen3_5_text"), prompts_of(3, 40)
    for split in "pipeline_parallel", "tensor_parallel":
        llm = tg.LanguageModel(model, strict=True, max_batch_tokens=32, **{split: 2})
        assert llm.generate(prompts, 9) == [greedy(model, prompt, 9) for prompt in prompts]


def real_model(folder, name, split):
    llm = tg.LanguageModel(name, strict=True, **{split: RANKS})
    with llm.dump(folder / "dumps", "*.mlp.*", iterations=range(1)):
        made = llm.generate(json.loads((folder / "prompts.json").read_text()), 64)
    (folder / f"made{RANK}.json").write_text(json.dumps(made))


def backend(folder):
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Tanh()), torch.randn(4, 16)
    expected = model(x)
    parallel.parallelize_module(model, mesh, {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()})
    fast = torch.compile(model, backend="tensorglass", fullgraph=True, options={"strict": True})
    with tg.profile() as profile:
        assert_same(fast(x), expected)
    assert {"_c10d_functional.all_reduce", "aten.linear"} <= {
        row.name.replace("addmm", "linear") for row in profile.rows("operator")
    }

    for weight in model.parameters():
        weight.mul_(2)
    assert_same(fast(x), model(x))

    def exchange(x):
        gathered = collectives.all_gather_tensor(x.exp(), 0, dist.group.WORLD.group_name)
        return collectives.reduce_scatter_tensor(gathered * 2, "sum", 0, dist.group.WORLD.group_name) + 1

    tg.compile(exchange, (x,), strict=True).save(path := folder / f"exchange{RANK}.tg")
    assert_same(tg.load(path)(x + RANK), exchange(x + RANK))


def lose_a_rank(folder, order):
    llm = tg.LanguageModel(build("gpt2", n_layer=1), tensor_parallel=2, timeout=3)
    with pytest.raises(tg.RankFailure, match="died or stopped answering"):
        for count, _ in enumerate(llm.stream([1, 2, 3])):
            if RANK == 1 and count == 2:
                os.kill(os.getpid(), signal.SIGKILL) if order == "killed" else time.sleep(600)
    os._exit(0)


@contextlib.contextmanager
def before_each_iteration(action):
    """Call `action` with the batch's tokens, before the engine gets them."""
    call = tg.Engine.__call__

    def watched(engine, tokens, *others):
        action(tokens)
        return call(engine, tokens, *others)

    with mock.patch.object(tg.Engine, "__call__", watched):
        yield


def recover(folder, split):
    """Each mishap strikes one rank, and afterwards all give the right answers."""
    model = build("gpt2", n_layer=2)
    llm = tg.LanguageModel(model, timeout=20, memory_limit=40_000, **{split: RANKS})
    prompts = [[1, 2, 3], [4] * 90]
    expected = [greedy(model, prompt, 4) for prompt in prompts]
    assert llm.generate(prompts, 4) == expected

    for unlucky in range(RANKS):

        def refuse_token(tokens, unlucky=unlucky):
            if unlucky == RANK and 299 in tokens:
                raise LookupError("no such luck")

        with before_each_iteration(refuse_token):
            good, bad = llm.submit(prompts[0], 4), llm.submit([299], 4)
            assert good.result() == expected[0]
            with pytest.raises(LookupError if unlucky == RANK else tg.RankFailure, match="no such luck"):
                bad.result()

        def press_ctrl_c(tokens, unlucky=unlucky):
            if unlucky == RANK:
                signal.raise_signal(signal.SIGINT)

        kept = llm.submit(prompts[1], 4)
        with (
            before_each_iteration(press_ctrl_c),
            pytest.raises(KeyboardInterrupt if unlucky == RANK else tg.RankFailure),
        ):
            llm.generate(prompts[0], 4)
        assert kept.result() == expected[1]

        # As when Ctrl-C comes between two iterations, one rank gives a request up and the others go on with it.
        abandoned = llm.submit(prompts[0], 9)
        llm.step()
        if unlucky == RANK:
            abandoned.cancel()
        else:
            with pytest.raises(tg.RankFailure, match="gave up"):
                abandoned.result()
        assert llm.generate(prompts, 4) == expected

    with pytest.raises(tg.RankFailure, match="different requests"):
        llm.submit([1] * (RANK + 1)).result()
    if not (child := os.fork()):
        try:
            llm.generate([1], 1)
        except tg.RankFailure as error:
            os._exit("forked" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert llm.generate(prompts, 4) == expected and llm.usage.pages_held == 0


def sample(folder, split):
    """Only the last rank samples, and yet all get the log-probabilities, the tool calls and the errors."""
    model = build("gpt2", n_layer=2)
    llm = tg.LanguageModel(model, tokenizer=byte_tokenizer(), timeout=20, **{split: RANKS})
    tools = [{"name": "tide", "parameters": {"properties": {"low": {"type": "boolean"}}, "required": ["low"]}}]
    settings = {"tools": tools, "tool_choice": "tide", "logprobs": 2, "repetition_penalty": 1.3, "speculate": True}
    failing = llm.submit([1, 2], logits_callback=lambda *_: 1 / 0)
    answers = llm.generate("Tide?", 120, temperature=1, n=2, **settings)
    with pytest.raises(ZeroDivisionError if RANK == RANKS - 1 else tg.RankFailure):
        failing.result()
    on_each_rank = [None] * RANKS
    dist.all_gather_object(on_each_rank, answers)
    assert on_each_rank == [answers] * RANKS and answers[0].finish_reason == "tool_calls"
    first = answers[0].logprobs[0]
    expected = model(torch.tensor([byte_tokenizer().encode("Tide?")])).logits[0, -1].log_softmax(-1)
    assert first.logprob == pytest.approx(expected[first.token].item(), abs=1e-4)
    assert llm.generate("Tide?", regex="low|high", num_beams=2) in ("low", "high")
    with pytest.raises(tg.RankFailure, match="different requests"):
        llm.generate([1], logit_bias={RANK: 1})
    with pytest.raises(tg.OptionError, match="can't be awaited"):
        next(llm.submit([1], 0).__await__())


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
    dist.destroy_process_group()
