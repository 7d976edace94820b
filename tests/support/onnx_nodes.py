"""ONNX's own node tests. Each passes, is refused with UnsupportedOperator, or fails.

One that draws random numbers is checked for its types alone, and does not count as passed.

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
from onnx.reference import ReferenceEvaluator

import tensorglass as tg
from tensorglass.onnx import backend


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def _arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _draws_random_numbers(case):
    return any(node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) for node in case.model.graph.node)


def _expected(case, inputs, outputs):
    """Give a case's results, which ONNX computes with the installed NumPy. Two kinds are computed again.

    A cast of whole floats to a sub-byte integer goes by way of int32, which wraps as ONNX Runtime does. Some versions
    of ml_dtypes wrap a float that is out of range, and others make it zero.

    A DFT is done in float64. In float32, NumPy leaves 1.9e-7 in two cases where the answer is zero, which is past their
    own tolerance.
    """
    given = [*map(np.asarray, _arrays(outputs))]
    if re.match(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]", case.name):
        return [_arrays(inputs)[0].astype(np.int32).astype(given[0].dtype)]
    if [node.op_type for node in case.model.graph.node] != ["DFT"]:
        return given
    signal, *others = _arrays(inputs)
    feed = dict(zip((x.name for x in case.model.graph.input), (signal.astype("f8"), *others), strict=True))
    return [ReferenceEvaluator(case.model).run(None, feed)[0].astype(given[0].dtype)]


def outcome(case):
    try:
        prepared = backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            for got, want in zip(prepared.run(_arrays(inputs)), _expected(case, inputs, outputs), strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape), (
                    got.dtype,
                    got.shape,
                    want.dtype,
                    want.shape,
                )
                if _draws_random_numbers(case):  # The expected numbers are NumPy's, which ONNX does not prescribe.
                    return "random", ""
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
