"""The figures that a model gives of its KV cache and its scheduler."""

from typing import NamedTuple


class Usage(NamedTuple):
    """The state of a language model's KV cache, and counts of the scheduler's work so far.

    Attributes:
        pages: The KV cache's capacity, in pages.
        pages_held: The memory that requests hold now, recurrent states included, in pages and rounded up.
        page_bytes: The size of one page of all layers, on the rank where it is largest. In a model without attention,
            a page is one request's state.
        iterations: The batches that the model has run.
        shared_tokens: The tokens that were found in the prefix cache, and so were not computed.
        preemptions: The times that a request had to give its pages up to an older one.
    """

    pages: int
    pages_held: int
    page_bytes: int
    iterations: int
    shared_tokens: int
    preemptions: int


class Queue(NamedTuple):
    """A language model's unfinished requests: those that hold pages of the KV cache, and those that wait for some."""

    running: int
    waiting: int
