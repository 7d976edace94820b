"""Generation's side of the request loop: plans each batch, runs it, and finds the request to blame if that fails."""

import math

from tensorglass.tasks.generation.agreement import RankAgreement
from tensorglass.tasks.generation.model_runner import ModelRunner
from tensorglass.tasks.generation.ranks import Ranks
from tensorglass.tasks.generation.scheduler import Chunk, Scheduler
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.usage import Usage

# The default for the most tokens in one iteration.
MAX_BATCH_TOKENS = 288
# After the system has refused memory, full batches are tried again this many iterations later. A try that fails
# costs a few iterations at most.
ITERATIONS_UNTIL_FULL_BATCH = 100


def _requests_in(chunks: list[Chunk]) -> list[Sequence]:
    """List each request of a batch once, however many of its beams that has."""
    return list(dict.fromkeys(chunk.sequence.request for chunk in chunks))


class GenerationBatcher:
    """Runs a language model's iterations. Every rank takes the same decisions, also about another rank's error."""

    def __init__(self, runner: ModelRunner, ranks: Ranks, max_batch_tokens: int) -> None:
        self._runner = runner
        self._ranks = ranks
        self._agreement = RankAgreement(ranks)
        self._full_batch_tokens = ranks.minimum(runner.tokens_within_memory_limit(max_batch_tokens))
        self._iterations_until_full_batch = 0
        self.scheduler = Scheduler(runner.layout, self._full_batch_tokens, runner.long_rope)

    @property
    def usage(self) -> Usage:
        runner = self._runner
        scheduler = self.scheduler
        page_bytes = runner.layout.page_bytes
        pages = runner.layout.budget // page_bytes
        return Usage(
            pages=pages,
            pages_held=min(math.ceil(scheduler.memory.held_bytes / page_bytes), pages),
            page_bytes=page_bytes,
            iterations=runner.iterations,
            shared_tokens=scheduler.prefix_hit_tokens,
            preemptions=scheduler.preemptions,
        )

    def add(self, sequence: Sequence) -> None:
        sequence.restart()
        self.scheduler.waiting.append(sequence)

    def run_iteration(self) -> list[Sequence]:
        if self._iterations_until_full_batch:
            self._iterations_until_full_batch -= 1
        else:
            self.scheduler.max_batch_tokens = self._full_batch_tokens
        chunks = self.scheduler.plan()
        if not chunks:
            return []
        with self._ranks.in_lockstep():
            if not self._agreement.holds_for(chunks):
                return self._start_over_with_common_requests()
            error = self._runner.run(chunks, self.scheduler.memory)
        if error is not None:
            self._isolate(error, chunks)
        self.scheduler.release_finished()
        return _requests_in(chunks)

    def release_finished(self) -> None:
        self.scheduler.release_finished()
        self.scheduler.drop_finished_from_queue()

    def reset(self) -> None:
        self.scheduler.reset()
        self._iterations_until_full_batch = 0

    def _isolate(self, error: Exception, chunks: list[Chunk]) -> None:
        """Arrange to retry a failed batch in smaller parts, or fail its request if it can't be made smaller."""
        self.scheduler.retract(chunks)
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        requests = _requests_in(chunks)
        if isinstance(error, MemoryError) and tokens > 1:
            self.scheduler.max_batch_tokens = tokens // 2
            self._iterations_until_full_batch = ITERATIONS_UNTIL_FULL_BATCH
        elif len(chunks) == 1 and chunks[0].sequence.guesses:  # A wrong guess may be what failed.
            chunks[0].sequence.speculates = False
        elif len(requests) > 1:
            for request in requests:
                request.must_run_alone = True
        else:
            requests[0].fail(error)
            self._iterations_until_full_batch = 0

    def _start_over_with_common_requests(self) -> list[Sequence]:
        """Fail the requests that some rank lacks, and schedule the rest afresh, so that the next plans are equal."""
        scheduler = self.scheduler
        sequences = [x for x in (*scheduler.running, *scheduler.waiting) if not x.finish_reason]
        self._agreement.fail_uncommon(sequences)
        self.reset()
        for sequence in sequences:
            self.add(sequence)
        return sequences
