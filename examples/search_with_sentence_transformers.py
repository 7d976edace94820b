"""`SentenceTransformer.encode` on Tensorglass. One line differs from plain Sentence Transformers."""

import torch
from sentence_transformers import SentenceTransformer

QUESTION = "What is a window made of?"
ANSWERS = ["Sand, melted and cooled into glass.", "The train leaves at nine.", "Bread needs flour, water and time."]

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
model.forward = torch.compile(model.forward, backend="tensorglass", options={"strict": True})

embeddings = model.encode(ANSWERS)
for score, answer in zip(embeddings @ model.encode(QUESTION), ANSWERS, strict=True):
    print(f"{score:7.4f}  {answer}")
