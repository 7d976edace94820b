from unittest import mock

import numpy as np
import pytest
import torch
from support.helpers import assert_same, long_except, relative_error
from support.language_models import build, greedy, prompts_of
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

import tensorglass as tg
from tensorglass.ir.grouped import MAX_BLOCK_ROWS
from tensorglass.tasks.generation import compiling
from tensorglass.tasks.generation.experts import grouped_matmul

SMALL = {"num_hidden_layers": 1, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen2_moe": {"num_experts": 5, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 48},
    "olmoe": {"num_experts": 64, "num_experts_per_tok": 8, "intermediate_size": 24},
    "granitemoe": {"num_local_experts": 3, "num_experts_per_tok": 1},
    "mixtral": {"num_local_experts": 1, "num_experts_per_tok": 1},
}


def mixture(kind="mixtral", **changes):
    return build(kind, **SMALL | changes)


def logits_of(llm, prompt):
    return torch.from_numpy(llm.logits(prompt))


@pytest.mark.parametrize("kind", long_except(FAMILIES, "qwen2_moe"))
def test_a_saved_mixture_of_experts_says_what_transformers_says(kind, tmp_path):
    model = mixture(kind, **FAMILIES[kind])
    before = model.config._experts_implementation
    tg.LanguageModel(model, strict=True).save(tmp_path / "model.tg")
    assert model.config._experts_implementation == before
    llm = tg.load(tmp_path / "model.tg", trust_code=kind == "qwen2_moe")
    prompts = prompts_of(1, 20, 240)
    assert llm.generate(prompts, 8) == [greedy(model, prompt, 8) for prompt in prompts]
    assert_same(logits_of(llm, prompts[2]), model(torch.tensor(prompts[2:])).logits[0], 1e-4)


@pytest.mark.long
@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-5), ("int8", 0.03), ("int4", 0.03)])
def test_experts_may_be_transposed_and_have_biases(precision, error):
    """Four bits hold these experts' weights exactly, so only the activations are rounded."""
    model = mixture(num_local_experts=4, intermediate_size=96)
    config = build("gpt_oss", **SMALL, num_local_experts=4, intermediate_size=96).config
    model.model.layers[0].mlp.experts = experts = GptOssExperts(config)
    for weight in experts.parameters():
        weight.data = torch.randint(-8, 8, weight.shape) / 32
        weight.data[:, ::32] = -8 / 32
    (prompt,) = prompts_of(30)
    kept = [] if precision == "float32" else ["*.self_attn", "lm_head"]
    got = logits_of(tg.LanguageModel(model, precision, strict=True, keep_float32=kept), prompt)
    assert relative_error(got, model(torch.tensor([prompt])).logits[0]) < error


@pytest.mark.parametrize("precision", long_except(["float32", "bfloat16", "int8", "int4"], "int4"))
def test_experts_are_quantized_and_give_the_same_bits_in_any_batch(precision, tmp_path):
    model = mixture(num_local_experts=3, intermediate_size=1100)
    llm = tg.LanguageModel(model, precision, strict=True)
    # Some expert gets more rows than one row block holds.
    (prompt,) = prompts_of(MAX_BLOCK_ROWS * 3 // 2 + 10)
    whole = llm.logits(prompt)
    llm.save(tmp_path / "model.tg")
    for tokens in 1, 7:
        assert np.array_equal(tg.load(tmp_path / "model.tg", max_batch_tokens=tokens).logits(prompt), whole)
    assert llm.report.float32_layers == (() if precision == "float32" else ("model.layers.0.mlp.gate",))
    bytes_per_weight = {"float32": 4, "bfloat16": 2, "int8": 1, "int4": 0.5}[precision]
    assert llm.report.weight_bytes < 1.6 * bytes_per_weight * sum(x.numel() for x in model.parameters())


@pytest.mark.long
def test_experts_from_a_bfloat16_checkpoint_are_stored_that_way():
    model = mixture(num_local_experts=16, intermediate_size=144).bfloat16().float()
    llm = tg.LanguageModel(model, strict=True)
    assert llm.report.weight_bytes < 0.6 * sum(x.nbytes for x in model.parameters())
    assert_same(logits_of(llm, [1, 2, 3]), model(torch.tensor([[1, 2, 3]])).logits[0], 1e-4)


@pytest.mark.long
def test_calibration_leaves_a_router_that_is_a_linear_module_as_it_was():
    model = mixture("phimoe", num_local_experts=4)
    with mock.patch.object(compiling, "calibrated_weights", wraps=compiling.calibrated_weights) as calibrate:
        llm = tg.LanguageModel(model, "int4", calibration=prompts_of(200), strict=True)
    *_, chosen = calibrate.call_args.args
    assert llm.report.float32_layers == ("model.layers.0.mlp.router",)
    assert chosen.isdisjoint(llm.report.float32_layers)


class Grouped(torch.nn.Module):
    def __init__(self, matrices):
        super().__init__()
        self.matrices = torch.nn.Parameter(matrices)

    def forward(self, rows, sizes):
        return grouped_matmul(rows, self.matrices, sizes).relu()


@pytest.mark.parametrize("target", long_except(["cpu", "cpu:generic"], "cpu"))
def test_a_grouped_matmul_takes_groups_of_any_size(target):
    total = 2 * MAX_BLOCK_ROWS + 3
    model = Grouped(torch.randn(4, 300, 53))
    rows = torch.randn(total, 300)
    cuts = [[total, 0, 0, 0], [0, 0, 0, total], [1, MAX_BLOCK_ROWS, 1, MAX_BLOCK_ROWS + 1], [0, total - 9, 9, 0]]
    engine = tg.compile(model, (rows, torch.tensor(cuts[0])), strict=True, target=target, guard="overflow")
    for sizes in map(torch.tensor, cuts):
        assert_same(engine(rows, sizes), model(rows, sizes), 1e-4)
