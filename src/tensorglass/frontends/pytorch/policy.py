"""The allow and deny lists."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

from tensorglass.errors import OptionError
from tensorglass.frontends.pytorch.sources import operator_name
from tensorglass.frontends.shared.builder import Unsupported


@dataclass(frozen=True)
class Policy:
    """Which operators may be native. Denying wins."""

    allow: frozenset[str] | None
    deny: frozenset[str]

    @staticmethod
    def parse(allow: Collection[Any] | None, deny: Collection[Any]) -> "Policy":
        return Policy(
            None if allow is None else frozenset(map(_known_operator, allow)), frozenset(map(_known_operator, deny))
        )

    def check(self, op: OpOverload) -> None:
        names = {str(op), operator_name(op)}
        if names & self.deny:
            raise Unsupported("it is on the deny list")
        if self.allow is not None and not names & self.allow:
            raise Unsupported("it is not on the allow list")


def find_operator(parts: list[str]) -> Any:
    """An overload, or a packet of them, or None."""
    found: Any = torch.ops
    for part in parts:
        found = getattr(found, part, None)
    return found if isinstance(found, OpOverload | torch._ops.OpOverloadPacket) else None


def _known_operator(given: Any) -> str:
    parts = str(given).removeprefix("torch.ops.").replace("::", ".").split(".")
    for candidate in (parts, ["aten", *parts]):
        if (found := find_operator(candidate)) is not None:
            return str(found)
    close = "".join(
        f" Did you mean 'aten.{name}'?" for name in difflib.get_close_matches(parts[-1], dir(torch.ops.aten), 1)
    )
    raise OptionError(f"PyTorch has no operator {given!r}. Operators go by names such as 'aten.gelu'.{close}")
