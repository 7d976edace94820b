"""The corpus: which model goes through which entry point, in which precision and for which targets."""

from typing import NamedTuple

ISAS = ("cpu:avx512", "cpu:avx2", "cpu:neon", "cpu:generic")
DOT_PRODUCTS = {
    "int8": ("cpu:avx512+vnni", "cpu:avx2+vnni", "cpu:neon+dotprod"),
    "bfloat16": ("cpu:avx512+bf16", "cpu:neon+bf16"),
}


class Case(NamedTuple):
    """`model` names a function in `models.py`, and `route` one in `worker.py`."""

    model: str
    route: str = "engine"
    precision: str = "float32"


CASES = {
    "encoder": Case("encoder"),
    "encoder-bfloat16": Case("encoder", precision="bfloat16"),
    "encoder-int8": Case("encoder", precision="int8"),
    "encoder-int4": Case("encoder", precision="int4"),
    "encoder-float16": Case("half_encoder"),
    "encoder-rebuilt": Case("encoder", "rebuilt"),
    "encoder-torch-compile": Case("encoder", "torch_compile"),
    "written-attention": Case("written_attention"),
    "written-norms": Case("written_norms"),
    "convolutions": Case("convolutions"),
    "convolutions-int8": Case("convolutions", precision="int8"),
    "resizing": Case("resizing"),
    "recurrent": Case("recurrent"),
    "indexing": Case("indexing"),
    "functions": Case("functions"),
    "state-and-branch": Case("state_and_branch"),
    "fallback": Case("fallback"),
    "onnx-encoder": Case("onnx_encoder"),
    "onnx-encoder-int8": Case("onnx_encoder", precision="int8"),
    "onnx-convolutions": Case("onnx_convolutions"),
    "onnx-resizing": Case("onnx_resizing"),
    "onnx-recurrent": Case("onnx_recurrent"),
    "llama": Case("llama", "language_model"),
    "llama-int8": Case("llama", "language_model", "int8"),
    "llama-int4": Case("llama", "language_model", "int4"),
    "gpt2": Case("gpt2", "language_model"),
}


def targets_of(name: str) -> tuple[str, ...]:
    """List each ISA, and whatever else the case's precision can use: a dot product instruction, or a GPU."""
    case = CASES[name]
    if case.route == "language_model":
        return ISAS
    if case.precision == "float32":
        return (*ISAS, "cuda")
    return (*ISAS, *DOT_PRODUCTS.get(case.precision, ()))
