"""What sampling and a JSON schema cost SmolLM2's decoding, and whether every reply that finishes is valid.

Times are CPU times with one thread. MODEL may be a saved model.
"""

import argparse
import functools
import json
import os
import statistics
import time
import timeit

import jsonschema

import tensorglass as tg
from tensorglass.tasks.generation.logprobs import TokenScorer
from tensorglass.tasks.generation.processors import CountPenalty, RepetitionPenalty
from tensorglass.tasks.generation.sampling import Sampler
from tensorglass.tasks.generation.settings import Settings

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["captain", "cook", "engineer", "passenger"]},
        "hobbies": {"type": "array", "items": {"type": "string", "maxLength": 30}, "maxItems": 3},
        "address": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "postcode": {"type": "string", "pattern": "^[0-9]{5}$"}},
            "required": ["city", "postcode"],
            "additionalProperties": False,
        },
        "seasick": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "hobbies", "address", "seasick"],
    "additionalProperties": False,
}
CHAT = [{"role": "user", "content": "Invent a person on a ferry. Give name, age, role, hobbies and address as JSON."}]
MAX_NEW_TOKENS = 160


def timed_reply(llm, count, **settings):
    """Give a finished request and its CPU seconds, from before it is submitted. Its prompt's pages are cached."""
    start = time.process_time()
    request = llm.submit(CHAT, count, temperature=1, **settings)
    request.result()
    return request, time.process_time() - start


def compare_replies(llm, replies):
    """Sample each reply under the schema, and then a free one of the same length, so that both see the same machine."""
    timed_reply(llm, 1)
    _, first_seconds = timed_reply(llm, 1, json_schema=SCHEMA)
    pairs = []
    finished = valid = tokens = 0
    for seed in range(replies):
        held, held_seconds = timed_reply(llm, MAX_NEW_TOKENS, seed=seed, json_schema=SCHEMA)
        _, free_seconds = timed_reply(llm, len(held.tokens), seed=seed, stop_tokens=[])
        pairs.append((held_seconds, free_seconds))
        tokens += len(held.tokens)
        if held.finish_reason == "stop":
            finished += 1
            valid += jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(held.result()))
    held_total, free_total = map(sum, zip(*pairs, strict=True))
    median = statistics.median(held / free for held, free in pairs)
    print(f"The first constrained request took {first_seconds:.2f} s, with indexing the vocabulary.")
    print(f"Of {replies} replies, {finished} finished and {valid} of those are valid. They have {tokens:,} tokens.")
    print(
        f"A token takes {free_total / tokens * 1e3:.2f} ms free, {held_total / tokens * 1e3:.2f} ms under the schema."
    )
    print(f"That is {held_total / free_total - 1:+.1%} in all, and {median - 1:+.1%} for the median reply.")
    return valid == finished


def time_samplers(llm):
    """Time each way of picking a token, over the logits of a real answer."""
    request, _ = timed_reply(llm, 64, seed=0, stop_tokens=[])
    tokens = request.prompt_tokens + request.tokens
    rows = llm.logits(tokens)[-64:]
    penalties = [RepetitionPenalty(1.1), CountPenalty(0.5, 0.5, len(request.prompt_tokens))]
    samplers = {
        "greedy": Sampler(Settings()),
        "temperature=1": Sampler(Settings(temperature=1)),
        "top_p=0.9": Sampler(Settings(temperature=1, top_p=0.9)),
        "min_p=0.05": Sampler(Settings(temperature=1, min_p=0.05)),
        "top_k=50, top_p=0.9": Sampler(Settings(temperature=1, top_k=50, top_p=0.9)),
        "greedy, three penalties": Sampler(Settings(), penalties),
    }
    jobs = {name: functools.partial(x.pick, number=0, tokens=tokens) for name, x in samplers.items()}
    jobs["logprobs=5"] = functools.partial(TokenScorer(5, None), 0)
    for name, job in jobs.items():
        timer = timeit.Timer(lambda job=job: [job(row.copy()) for row in rows], timer=time.process_time)
        print(f"{name:24} {min(timer.repeat(5, 1)) / len(rows) * 1e6:4.0f} us a token")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int4")
    parser.add_argument("--replies", type=int, default=200)
    arguments = parser.parse_args()
    if os.path.isfile(arguments.model):
        model = tg.load(arguments.model, threads=1)
    else:
        model = tg.LanguageModel(arguments.model, arguments.precision, threads=1)
    time_samplers(model)
    raise SystemExit(not compare_replies(model, arguments.replies))
