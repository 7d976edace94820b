"""A `transformers.pipeline` whose model runs on Tensorglass. One line differs from plain Transformers."""

import sys

import torch
import transformers

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["The build took two seconds.", "Nothing I tried would even install, and the errors said nothing.", "Fine!"]

classify = transformers.pipeline("text-classification", model=MODEL, device="cpu")
classify.model.forward = torch.compile(classify.model.forward, backend="tensorglass", options={"strict": True})

for text in sys.argv[1:] or TEXTS:
    (result,) = classify(text)
    print(f"{result['label']} {result['score']:.4f}  {text}")
