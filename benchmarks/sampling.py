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


def timed_replies(llm, counts, first_seed, **settings):
    """Sample replies together, of at most `counts` tokens each. Give the requests, and the CPU seconds for all.

    That includes submitting them. The prompt's pages are cached.
    """
    start = time.process_time()
    requests = [
        llm.submit(CHAT, count, temperature=1, seed=first_seed + n, **settings) for n, count in enumerate(counts)
    ]
    for request in requests:
        request.result()
    return requests, time.process_time() - start


def compare_replies(llm, replies, batch):
    """Sample each batch under the schema, and at once a free one of the same lengths, so both meet the same load."""
    pairs = []
    requests = []
    for seed in range(0, replies, batch):
        held, held_seconds = timed_replies(llm, [MAX_NEW_TOKENS] * batch, seed, json_schema=SCHEMA)
        _, free_seconds = timed_replies(llm, [len(request.tokens) for request in held], seed, stop_tokens=[])
        pairs.append((held_seconds, free_seconds))
        requests += held
    finished = [request.result() for request in requests if request.finish_reason == "stop"]
    valid = sum(jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text)) for text in finished)
    tokens = sum(len(request.tokens) for request in requests)
    held_ms, free_ms = (sum(seconds) / tokens * 1e3 for seconds in zip(*pairs, strict=True))
    median = statistics.median(held / free for held, free in pairs)
    print(f"{len(requests)} replies, {batch} at a time: {len(finished)} finished, and {valid} of those are valid.")
    print(f"  A token takes {free_ms:.2f} ms free, and {held_ms:.2f} ms under the schema.")
    print(f"  That is {held_ms / free_ms - 1:+.1%} in all, and {median - 1:+.1%} at the median.", flush=True)
    return valid == len(finished)


def time_samplers(llm):
    """Time each way of picking a token, over the logits of a real answer."""
    (request,), _ = timed_replies(llm, [64], 0, stop_tokens=[])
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
    parser.add_argument("--replies", type=int, default=200, help="sampled eight at a time, and a tenth of them alone")
    arguments = parser.parse_args()
    if os.path.isfile(arguments.model):
        model = tg.load(arguments.model, threads=1)
    else:
        model = tg.LanguageModel(arguments.model, arguments.precision, threads=1)
    time_samplers(model)
    _, first_seconds = timed_replies(model, [1], 0, json_schema=SCHEMA)
    print(f"The first constrained request took {first_seconds:.2f} s, with indexing the vocabulary.", flush=True)
    are_valid = [
        compare_replies(model, max(arguments.replies // 10, 1), 1),
        compare_replies(model, arguments.replies, 8),
    ]
    raise SystemExit(not all(are_valid))
