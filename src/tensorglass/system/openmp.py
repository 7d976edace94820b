"""Asks the OpenMP runtimes in this process which cores a thread had before they bound it.

With `OMP_PROC_BIND` set, importing PyTorch binds the main thread to one of OpenMP's *places*, usually a single core.
That is meant to spread OpenMP's threads, and not to take cores from the process.
"""

import contextlib
import ctypes
import os
import re

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# GNU's runtime, Intel's or LLVM's, in a line of /proc/self/maps. Wheels add a digest to the name.
_RUNTIME_PATH = re.compile(rb"/.*/lib(?:gomp|iomp5|omp)[-.][^/\n]*$", re.MULTILINE)


def before_binding(mask: set[int]) -> set[int]:
    """Widen this thread's affinity mask to all of OpenMP's places if OpenMP set it. Any other mask is the user's."""
    if not any(name in os.environ for name in _BINDING_VARIABLES):
        return mask
    cpus = set(mask)
    for runtime in _loaded_runtimes():
        places = [_cpus_of(runtime, number) for number in range(runtime.omp_get_num_places())]
        # A thread that OpenMP did not start has no place, and inherits the main thread's, which is the first.
        own_place = max(runtime.omp_get_place_num(), 0)
        if places and mask in (places[0], places[own_place]):
            cpus.update(*places)
    return cpus


def _loaded_runtimes() -> list[ctypes.CDLL]:
    """Open each runtime that is already loaded, and that has OpenMP 4.5's functions for places."""
    try:
        with open("/proc/self/maps", "rb") as file:
            paths = set(_RUNTIME_PATH.findall(file.read()))
    except OSError:
        return []
    runtimes = []
    for path in paths:
        with contextlib.suppress(OSError):
            runtimes.append(ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD))
    return [runtime for runtime in runtimes if hasattr(runtime, "omp_get_place_proc_ids")]


def _cpus_of(runtime: ctypes.CDLL, place: int) -> set[int]:
    cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
    runtime.omp_get_place_proc_ids(place, cpus)
    return set(cpus)
