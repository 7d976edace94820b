"""ONNX's own node tests. Each passes, is refused with UnsupportedOperator, or fails.

python tests/support/onnx_nodes.py [PATTERN]
"""

import collections
import functools
import re
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import tensorglass as tg
from tensorglass.onnx import backend


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def _arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def outcome(case):
    try:
        prepared = backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            for got, want in zip(prepared.run(_arrays(inputs)), map(np.asarray, _arrays(outputs)), strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape), (
                    got.dtype,
                    got.shape,
                    want.dtype,
                    want.shape,
                )
                if want.dtype.kind in "biu":
                    np.testing.assert_array_equal(got, want)
                else:
                    rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol  # As ONNX's runner.
                    np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), rtol, case.atol)
    except tg.UnsupportedOperator as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    return "passed", ""


def main(pattern=""):
    counts = collections.Counter()
    for case in (case for case in cases() if re.search(pattern, case.name)):
        result, detail = outcome(case)
        counts[result] += 1
        if detail:
            print(result, case.name, " ".join(detail.split())[:330], flush=True)
    print(f"{dict(counts)}: {counts['passed'] / counts.total():.1%} of {counts.total()} pass")
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
