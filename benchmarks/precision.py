"""int8 and bfloat16: speed beside float32 and ONNX Runtime's `quantize_dynamic`, and MiniLM's embeddings."""

import pydoc_data.topics
import random
import re
import tempfile

import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from turns import build, in_turns, milliseconds, ratio, workloads

import tensorglass as tg
from tensorglass.system.cores import available_cores


def quantized_session(model, inputs, folder):
    exported = torch.onnx.export(model, inputs, verbose=False).model_proto
    del exported.graph.value_info[:]  # The quantizer transposes weights, and then trips over their stated shapes.
    onnx.save(exported, f"{folder}/model.onnx")
    quantize_dynamic(f"{folder}/model.onnx", f"{folder}/int8.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = available_cores()
    session = onnxruntime.InferenceSession(f"{folder}/int8.onnx", options)
    feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def speed(workload, with_peer):
    model, inputs = build(workload)
    engines = {name: tg.compile(model, inputs, precision=name) for name in ("float32", "bfloat16", "int8")}
    calls = {name: lambda engine=engine: engine(*inputs) for name, engine in engines.items()}
    if with_peer:
        with tempfile.TemporaryDirectory() as folder:
            calls["quantize_dynamic"] = quantized_session(model, inputs, folder)
    times, exact = dict(zip(calls, in_turns(list(calls.values())), strict=True)), model(*inputs)
    for name, call in calls.items():
        error, gain = (call() - exact).norm() / exact.norm(), ratio(times["float32"], times[name])
        print(f"{workload} {name}: {milliseconds(times[name])}, {gain:.2f}x float32, relative error {error:.1e}")
    if with_peer:
        print(f"{workload}: int8 is {ratio(times['quantize_dynamic'], times['int8']):.2f}x quantize_dynamic")


def embeddings():
    """On sentences of Python's reference manual, which every installation has."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences = random.Random(0).sample(sorted(set(re.findall(r"[A-Z][a-z]+ [^.]{10,400}\.", text))), 200)
    tokens = transformers.AutoTokenizer.from_pretrained(workloads.MINILM)(sentences, padding=True, return_tensors="pt")
    model, inputs = build("minilm-1x16")[0], (tokens["input_ids"], tokens["attention_mask"])
    pooled = {
        name: (tg.compile(model, inputs, precision=name)(*inputs) * inputs[1][..., None]).sum(1)
        for name in ("float32", "bfloat16", "int8")
    }
    for name in "bfloat16", "int8":
        least = torch.cosine_similarity(pooled[name], pooled["float32"]).min()
        print(f"MiniLM in {name}: the least cosine is {least:.5f}")


if __name__ == "__main__":
    with torch.no_grad():
        speed("bert-1x128", with_peer=True)
        speed("minilm-1x16", with_peer=True)
        speed("resnet50-1", with_peer=False)
        embeddings()
