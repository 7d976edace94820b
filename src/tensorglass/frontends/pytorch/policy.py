"""The user's allow and deny lists, which say which operators may be compiled and which must fall back to PyTorch."""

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
    """The operators that may be compiled to native code: those in `allow`, or all if it is None, less `deny`."""

    allow: frozenset[str] | None
    deny: frozenset[str]

    @staticmethod
    def parse(allow: Collection[Any] | None, deny: Collection[Any]) -> "Policy":
        """Build a policy from operators or their names. Raises `OptionError` for one that PyTorch does not have."""
        return Policy(
            allow=None if allow is None else frozenset(map(_canonical_name, allow)),
            deny=frozenset(map(_canonical_name, deny)),
        )

    def check(self, op: OpOverload) -> None:
        """Raise `Unsupported` if `op` must fall back to PyTorch."""
        names = {str(op), operator_name(op)}
        if names & self.deny:
            raise Unsupported("it is on the deny list")
        if self.allow is not None and not names & self.allow:
            raise Unsupported("it is not on the allow list")


def find_operator(parts: list[str]) -> Any:
    """Look up a path such as `["aten", "add"]` in `torch.ops`. Returns an overload, a packet of them, or None."""
    found: Any = torch.ops
    for part in parts:
        found = getattr(found, part, None)
    return found if isinstance(found, OpOverload | torch._ops.OpOverloadPacket) else None


def _canonical_name(given: Any) -> str:
    """Turn any spelling of an operator, such as `gelu` or `aten::gelu`, into PyTorch's own, or raise `OptionError`."""
    parts = str(given).removeprefix("torch.ops.").replace("::", ".").split(".")
    for candidate in (parts, ["aten", *parts]):
        if (found := find_operator(candidate)) is not None:
            return str(found)
    close = difflib.get_close_matches(parts[-1], dir(torch.ops.aten), 1)
    suggestion = f" Did you mean 'aten.{close[0]}'?" if close else ""
    raise OptionError(f"PyTorch has no operator {given!r}. Operators go by names such as 'aten.gelu'.{suggestion}")
