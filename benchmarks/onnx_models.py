"""ONNX files under Tensorglass and ONNX Runtime, in turns: the largest difference, and the ratio of speeds."""

import tempfile

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from turns import build, in_turns, milliseconds, ratio

import tensorglass as tg
from tensorglass.system.cores import available_cores


def race(title, path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = available_cores()
    session, engine = onnxruntime.InferenceSession(path, options), tg.compile(path)
    for feed in feeds:
        calls = lambda feed=feed: session.run(None, feed)[0], lambda feed=feed: engine(**feed)
        theirs, ours = in_turns(calls)
        error = np.abs(calls[0]() - calls[1]()).max()
        shape = "x".join(map(str, next(iter(feed.values())).shape))
        times = f"ONNX Runtime {milliseconds(theirs)}, ours {milliseconds(ours)}"
        print(f"{title} {shape}: {times}, {ratio(theirs, ours):.2f}x, differ by {error:.1e}")


def sentences(batch, length):
    tokens = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    mask = np.ones_like(tokens)
    mask[:, length - 2 :] = 0
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}


def main():
    shapes = [(1, 16), (3, 37), (1, 128), (8, 64), (1, 512)]
    race("MiniLM", hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), [sentences(*x) for x in shapes])
    with tempfile.TemporaryDirectory() as folder:
        model, (image,) = build("resnet50-1")
        torch.onnx.export(model, (image,), path := f"{folder}/model.onnx", input_names=["image"], verbose=False)
        race("ResNet-50", path, [{"image": image.numpy()}])


if __name__ == "__main__":
    main()
