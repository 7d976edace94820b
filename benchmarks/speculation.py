"""How much faster SmolLM2 decodes with `speculate=True`, on two answers that repeat their prompt and a free one."""

import statistics
import sys
import time

import tensorglass as tg

PASSAGE = (
    "The ferry leaves the north quay at seven in the morning and reaches the island a little before nine. Passengers "
    "with bicycles should board first, by the ramp at the stern. The kiosk on the upper deck sells coffee, bread and "
    "postcards, but takes no cards. In winter the afternoon crossing is often cancelled, so ask at the harbour office "
    "before you set out. Dogs travel free, and must stay on a lead until the gangway is down."
)
REQUESTS = {
    "copy": f"Repeat this text exactly:\n\n{PASSAGE}",
    "edit": f'Replace the word "ferry" with "boat" in this text:\n\n{PASSAGE}',
    "free": "Why is the sky blue?",
}


def decode(llm, request, speculate):
    """Give an answer's tokens, and the seconds and iterations that followed its first."""
    running = llm.submit([{"role": "user", "content": request}], 128, speculate=speculate)
    while not running.tokens:
        llm.step()
    start, iterations = time.perf_counter(), llm.usage.iterations
    running.result()
    return running.tokens, time.perf_counter() - start, llm.usage.iterations - iterations


if __name__ == "__main__":
    for precision in "float32", "int8", "int4":
        llm = tg.LanguageModel(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct", precision)
        for name, request in REQUESTS.items():
            rounds = [(decode(llm, request, False), decode(llm, request, True)) for _ in range(3)]
            assert all(plain[0] == speculated[0] for plain, speculated in rounds)
            lead = statistics.median(plain[1] / speculated[1] for plain, speculated in rounds)
            tokens, _, iterations = rounds[0][1]
            print(f"{precision:8} {name}  {lead:.2f}x  {len(tokens)} tokens in {iterations + 1} iterations", flush=True)
