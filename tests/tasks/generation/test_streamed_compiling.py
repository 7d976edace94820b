"""A checkpoint compiles without being loaded, to the same bits, and a broken one is refused with the cause."""

import errno
import io
import json
import os
import sys

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from support.families import family
from support.helpers import long_except
from support.language_models import VOCABULARY, build, prompts_of
from torch.utils._python_dispatch import TorchDispatchMode

import tensorglass as tg
from tensorglass.options import Options
from tensorglass.runtime.pytorch.weights import TorchWeights
from tensorglass.system import free_memory
from tensorglass.tasks.generation.compiling import compile_language_model
from tensorglass.tasks.generation.pretrained_model import open_model
from tensorglass.tasks.generation.ranks import Ranks
from tensorglass.tasks.pretrained import load_pretrained
from tensorglass.weights import lazy, sources
from tensorglass.weights.lazy import LazyTensor
from tensorglass.weights.store import StoredTensors

pytestmark = pytest.mark.filterwarnings("ignore:.*Prompts must be token ids")

(PROMPT,) = prompts_of(9)
SMALL_PART = 8192
KINDS = {
    "llama": {"num_hidden_layers": 1},
    "gpt2": {"n_layer": 1},
    "mixtral": {"num_hidden_layers": 1, "num_local_experts": 3},
}


def checkpoint(folder, kind="llama", dtype=torch.bfloat16):
    build(kind, **KINDS[kind]).to(dtype).save_pretrained(folder, max_shard_size="60kB")
    return folder


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def use_small_parts(monkeypatch, tmp_path):
    """Make a tiny model's matrices count as large. Gives the list that gets the size of each part that is read."""
    monkeypatch.setenv("TENSORGLASS_CACHE_DIR", str(tmp_path / "cache"))  # The size of a part is in no key.
    monkeypatch.setattr(sources, "MAX_PART_ELEMENTS", SMALL_PART)
    monkeypatch.setattr(lazy, "SLAB_ELEMENTS", 2048)
    sizes = []
    for source in TorchWeights, StoredTensors:

        def part(self, name, box, read=source.part):
            array = read(self, name, box)
            sizes.append(array.size)
            return array

        monkeypatch.setattr(source, "part", part)
    return sizes


@pytest.mark.parametrize(
    ("kind", "dtype", "precision"),
    [
        ("mixtral", torch.bfloat16, "int4"),
        pytest.param("mixtral", torch.float16, "float32", marks=pytest.mark.long),
        pytest.param("gpt2", torch.float32, "int8", marks=pytest.mark.long),
        pytest.param("llama", torch.float16, "bfloat16", marks=pytest.mark.long),
        pytest.param("llama", torch.bfloat16, "float32", marks=pytest.mark.long),
    ],
)
def test_compiling_and_rebuilding_in_parts_give_the_same_bits(kind, dtype, precision, tmp_path, monkeypatch):
    folder = checkpoint(tmp_path / "model", kind, dtype)
    whole = tg.LanguageModel(loaded(folder), precision, threads=1)
    whole.save(tmp_path / "a.tg")
    rebuilt = tg.load(tmp_path / "a.tg", trust_code=False, threads=1).logits(PROMPT)
    if precision == "float32":
        np.testing.assert_allclose(rebuilt, loaded(folder)(torch.tensor([PROMPT])).logits[0], atol=1e-4)
    sizes = use_small_parts(monkeypatch, tmp_path)
    assert np.array_equal(tg.LanguageModel(folder, precision, threads=1).logits(PROMPT), whole.logits(PROMPT))
    assert np.array_equal(tg.load(tmp_path / "a.tg", trust_code=False, threads=1).logits(PROMPT), rebuilt)
    assert max(sizes) <= 2 * SMALL_PART  # A part is at least one panel.


class LargestAllocation(TorchDispatchMode):
    """Records the most floats that any operator allocates, also within a lazy tensor's own operators."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if LazyTensor in types:
            with self:
                return LazyTensor.__torch_dispatch__(op, types, args, kwargs)
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.is_cpu and result.is_floating_point() and not op.is_view:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", KINDS)
def test_an_opened_checkpoint_runs_without_a_copy_of_any_matrix(kind, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "SLAB_ELEMENTS", 2048)
    reference = loaded(checkpoint(tmp_path, kind, dtype))
    tokens = torch.tensor([PROMPT])
    with LargestAllocation() as largest:
        model = open_model(tmp_path)
        logits = model(tokens).logits
    torch.testing.assert_close(logits, reference(tokens).logits, atol=1e-4, rtol=1e-4)
    assert 2048 <= largest.elements <= 5000 < reference.get_input_embeddings().weight.numel()
    for (name, x), (expected_name, y) in zip(model.named_parameters(), reference.named_parameters(), strict=True):
        assert name == expected_name and torch.equal(x, y)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickled_checkpoint_opens_with_its_weights_tied(is_zip, tmp_path):
    original = build("llama", num_hidden_layers=1).bfloat16()
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    model = open_model(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight and isinstance(model.lm_head.weight, LazyTensor)
    assert all(torch.equal(x, y.float()) for x, y in zip(model.parameters(), original.parameters(), strict=True))


def test_any_auto_class_opens_and_may_lack_unused_weights(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 8}
    original = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=20, **sizes)).eval()
    original.save_pretrained(tmp_path)
    with pytest.raises(tg.FileError, match=r"lacks weights that an encoder needs, such as pooler\."):
        load_pretrained(transformers.AutoModel, str(tmp_path), "an encoder")
    model = load_pretrained(transformers.AutoModel, str(tmp_path), "an encoder", optional=("pooler.",))
    tokens = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(model(tokens)[0], original.bert(tokens)[0])


@pytest.mark.long
def test_a_checkpoint_that_also_reads_images_generates_text_without_its_vision_weights(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Mistral3Config(text_config=text, vision_config=sizes | {"intermediate_size": 4096})
    model = transformers.Mistral3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    llm = tg.LanguageModel(tmp_path, strict=True)
    with torch.no_grad():
        assert np.allclose(llm.logits(PROMPT), model(torch.tensor([PROMPT])).logits[0], atol=1e-5)
    assert llm.report.weight_bytes < sum(x.nbytes for x in model.model.vision_tower.parameters())


def test_an_mxfp4_checkpoint_opens_with_float_weights(tmp_path):
    model = family("gpt_oss").bfloat16()
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        # The halves of each byte stand for 1 and -2, and the scale is 2**-3.
        tensors[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0xC2, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 124, dtype=torch.uint8)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    weight = open_model(tmp_path).model.layers[1].mlp.experts.down_proj
    assert weight.dtype is torch.float32 and weight[3, :, 5].tolist() == [0.125, -0.25] * 48


def test_a_bfloat16_model_is_not_copied():
    original = build("llama", num_hidden_layers=1).bfloat16()
    model = open_model(original)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.stored.data_ptr() == original.lm_head.weight.data_ptr()
    assert {x.dtype for x in model.parameters()} == {torch.float32}
    assert {x.dtype for x in original.parameters()} == {torch.bfloat16}


@pytest.mark.long
def test_a_bfloat16_model_compiles_with_an_adapter_and_a_matrix_of_its_own():
    class Mixing(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits @ self.mixing.T
            return output

    base = Mixing(build("llama", num_hidden_layers=1).config)
    base.mixing = torch.nn.Parameter(torch.randn(VOCABULARY, VOCABULARY) / 20)
    adapter = peft.LoraConfig(use_dora=True, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base.bfloat16(), adapter).eval()
    logits = tg.LanguageModel(model, strict=True).logits(PROMPT)
    np.testing.assert_allclose(logits, model.float()(torch.tensor([PROMPT])).logits[0], atol=1e-4)


class OneRank(Ranks):
    """The second of two ranks, which compiles without meeting the first."""

    rank = 1

    def __init__(self, shards, stages):
        self.shards = shards
        self.stages = stages
        self.shard = shards - 1
        self.stage = stages - 1


@pytest.mark.long
@pytest.mark.parametrize("ranks", [OneRank(2, 1), OneRank(1, 2)], ids=["tensor", "pipeline"])
def test_a_rank_reads_only_its_shard(ranks, tmp_path, monkeypatch):
    model = build("llama", num_hidden_layers=2, tie_word_embeddings=False)
    model.bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(lazy, "SLAB_ELEMENTS", 128)
    read = set()

    def stored_part(self, box, original=LazyTensor.stored_part):
        part = original(self, box)
        places = np.tensordot(part.stride(), np.indices(part.shape), 1)
        read.update((part.data_ptr() + places * part.itemsize).flat)
        return part

    monkeypatch.setattr(LazyTensor, "stored_part", stored_part)
    compile_language_model(tmp_path, None, Options(threads=1), ranks, "float32", None, None)
    assert 0.4 < len(read) / model.num_parameters() < 0.6


@pytest.mark.parametrize("kind", long_except(["llama", "gpt2"]))
def test_a_checkpoint_is_calibrated_as_the_loaded_model_is(kind, tmp_path):
    given = loaded(checkpoint(tmp_path, kind)), tmp_path
    models = (tg.LanguageModel(x, "int4", calibration=prompts_of(200, 100), threads=1) for x in given)
    assert np.array_equal(*(llm.logits(PROMPT) for llm in models))


def shard_with(folder, key):
    return folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][key]


def rewrite(folder, key, change):
    shard = shard_with(folder, key)
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(shard).items()}
    if (changed := change(tensors.pop(key))) is not None:
        tensors[key] = changed.contiguous()
    safetensors.torch.save_file(tensors, shard, {"format": "pt"})


def reconfigure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


KEY = "model.layers.0.self_attn.q_proj.weight"
EXPERT = "model.layers.0.block_sparse_moe.experts.1.w1.weight"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda x: shard_with(x, KEY).unlink(), r"its shard model-0.*safetensors is missing"),
        (lambda x: os.truncate(shard_with(x, KEY), 5000), r"model-0.*safetensors is truncated"),
        (lambda x: shard_with(x, KEY).write_text("version https://git-lfs.github.com/spec/v1"), "is a Git LFS pointer"),
        (lambda x: rewrite(x, KEY, lambda w: w[:90]), rf"{KEY} has the shape \[90, 96\], .* calls for \[96, 96\]"),
        (lambda x: rewrite(x, KEY, lambda w: None), f"lacks weights .* {KEY}"),
        (lambda x: rewrite(x, EXPERT, lambda w: w[:90]), r"make up model\.layers\.0\.mlp\.experts\.gate_up_proj"),
        (lambda x: rewrite(x, EXPERT, lambda w: None), r"make up model\.layers\.0\.mlp\.experts\.gate_up_proj"),
        (lambda x: os.truncate(x / "model.safetensors.index.json", 100), r"index\.json is truncated"),
        (lambda x: reconfigure(x, hidden_size="wide"), "'hidden_size'.*expected int"),
    ],
    ids=["no shard", "truncated", "pointer", "shape", "no tensor", "expert's shape", "no expert", "index", "config"],
)
def test_a_broken_checkpoint_is_refused_with_the_cause(damage, cause, tmp_path):
    damage(checkpoint(tmp_path, "mixtral"))
    with pytest.raises(tg.FileError, match=cause):
        tg.LanguageModel(tmp_path)


def test_a_weight_that_is_not_finite_is_not_blamed_on_paging(tmp_path):
    rewrite(checkpoint(tmp_path), KEY, lambda w: w * torch.nan)
    with pytest.raises(tg.CaptureError, match="not finite"):
        tg.LanguageModel(tmp_path)


def test_too_little_memory_is_named(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(free_memory, "MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr(free_memory, "available_memory", lambda: 1000)
    with pytest.raises(tg.OutOfMemory, match=r"hold the compiled weights: that takes [\d,]+ bytes, and 1,000 are"):
        llama[1](trust_code=False)
    monkeypatch.setattr(LazyTensor, "stored_part", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(tg.OutOfMemory, match="not enough memory to compile the model"):
        tg.LanguageModel(checkpoint(tmp_path))


def test_a_full_disk_is_named_and_leaves_no_file(llama, tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(tg.FileError, match="No space left"):
        llama[1]().save(tmp_path / "a.tg")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_terminal", long_except([True, False], True))
def test_a_bar_shows_only_on_a_terminal(is_terminal, llama, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    for name in "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE":
        monkeypatch.delenv(name, raising=False)
    tg.LanguageModel(llama[0])
    assert ("Packing the weights" in screen.getvalue()) == is_terminal


@pytest.mark.parametrize(("model", "revision"), [("someone/tiny", 3), (".", "main"), (object(), "main")])
def test_a_revision_that_means_nothing_is_refused(model, revision):
    with pytest.raises(tg.OptionError, match="revision"):
        tg.LanguageModel(model, revision=revision)
