"""Checks that all ranks are about to run the same batch, and brings them back together if they are not.

Otherwise messages of unequal sizes would abort the process, and equal ones would mix up the requests.
"""

import itertools
import zlib

from tensorglass.errors import RankFailure
from tensorglass.tasks.generation.ranks import Ranks
from tensorglass.tasks.generation.scheduler import Chunk
from tensorglass.tasks.generation.sequence import Sequence


class RankAgreement:
    """Compares the ranks' requests, and numbers each when all first run it. Their ids may differ between ranks."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._serials = itertools.count()

    def holds_for(self, chunks: list[Chunk]) -> bool:
        """Tell whether every rank has planned these chunks."""
        if self._ranks.count == 1:
            return True
        plan = [
            (x.serial, x.fingerprint, x.next_logits_position, start, x.tokens_between(start, end))
            for x, start, end in chunks
        ]
        if not self._ranks.all_have(zlib.crc32(repr(plan).encode())):
            return False
        for chunk in chunks:
            if chunk.sequence.serial is None:
                chunk.sequence.serial = next(self._serials)
        return True

    def fail_uncommon(self, sequences: list[Sequence]) -> None:
        """Fail those of this rank's unfinished `sequences` that keep the ranks from agreeing."""
        started = {(x.serial, x.next_logits_position): x for x in sequences if x.serial is not None}
        on_each_rank = self._ranks.gather(set(started))
        common = set.intersection(*on_each_rank)
        if any(keys != common for keys in on_each_rank):
            # The rank that gave up may be a call ahead, so the new requests are compared only once all have caught up.
            for key in started.keys() - common:
                started[key].fail(RankFailure("Another rank gave up this request, after an interrupt or `cancel`."))
            return
        new = [x for x in sequences if x.serial is None]
        prompts = [(x.fingerprint, x.next_logits_position, x.tokens) for x in new]
        if not self._ranks.all_have(zlib.crc32(repr(prompts).encode())):
            for sequence in new:
                sequence.fail(
                    RankFailure("The ranks have different requests. Each must make the same calls, in the same order.")
                )
