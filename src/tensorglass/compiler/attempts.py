"""Decides whether a call that broke a guard on a late size starts again, on another specialization."""

from dataclasses import dataclass, field

from tensorglass.engine.instance import Instance
from tensorglass.runtime.checks import LateGuardFailed

# A call may try each specialization that is kept, and then compile as many, each of which knows more of its late sizes.
MAX_ATTEMPTS = 32


@dataclass
class Attempts:
    """What one call has learned from the instances that it `failed` on, and the last that was `compiled` for it."""

    failed: list[Instance] = field(default_factory=list)
    late_sizes: dict[str, int] = field(default_factory=dict)
    loop_sizes: dict[str, int] = field(default_factory=dict)
    compiled: Instance | None = None

    def learn_from(self, instance: Instance, failure: LateGuardFailed) -> bool:
        """Note a failed guard, and tell whether another instance might take the call."""
        is_known = failure.sizes.items() <= self.late_sizes.items()
        is_known &= failure.loop_sizes.keys() <= self.loop_sizes.keys()
        self.failed.append(instance)
        self.late_sizes |= failure.sizes
        self.loop_sizes |= failure.loop_sizes
        is_hopeless = is_known and instance is self.compiled
        return failure.is_unforeseen and not is_hopeless and len(self.failed) <= MAX_ATTEMPTS
