"""The monotonic clock that timestamps all profile events."""

import functools
import time

# In nanoseconds. Generated code reads the same clock.
now = functools.partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)
