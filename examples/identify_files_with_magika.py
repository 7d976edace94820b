"""Magika on Tensorglass. One line differs from plain Magika: the one that swaps the session class."""

import sys

import onnxruntime
from magika import Magika

from tensorglass.onnx import InferenceSession

onnxruntime.InferenceSession = InferenceSession

PATHS = sys.argv[1:] or [__file__]

results = Magika().identify_paths(PATHS)
for path, result in zip(PATHS, results, strict=True):
    print(f"{path}: {f'{result.output.description} ({result.score:.0%})' if result.ok else result.status}")
