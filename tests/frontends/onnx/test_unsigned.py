import numpy as np
import onnx
import pytest
import torch
from support.onnx_models import assert_results

import tensorglass as tg

GRAPH = """<ir_version: 9, opset_import: ["" : 18]>
    g (T[n] x, T[n] y, T[n] count) => (T[n] a, T[n] b, T[n] c, bool[n] d, T[n] e, T[n] f, double[n] wide, T[n] back,
                                       T[3] top, T most) <int64[1] k = {3}> {
        product = Mul (x, y)
        a = Sub (product, x)
        b = Div (x, y)
        c = Mod (x, y)
        d = Less (x, y)
        e = BitShift <direction = "RIGHT"> (x, count)
        f = BitShift <direction = "LEFT"> (x, count)
        wide = Cast <to = 11> (x)
        back = CastLike (wide, x)
        top, at = TopK (x, k)
        most = ReduceMax <keepdims = 0> (x)
    }"""


@pytest.mark.parametrize("name", ["uint16", "uint32", "uint64"])
def test_values_past_the_signed_range(name, tmp_path):
    bits = np.iinfo(name).bits
    x, y = np.random.default_rng(0).integers(1, 2**bits, (2, bits + 3), name)
    count = np.arange(bits + 3).astype(name)
    tg.compile(onnx.parser.parse_model(GRAPH.replace("T[", f"{name}[").replace("T most", f"{name} most"))).save(
        tmp_path / "a.tg"
    )
    engine = tg.load(tmp_path / "a.tg", trust_code=False)
    wide = x.astype(float)
    want = [x * y - x, x // y, x % y, x < y, x >> count, x << count, wide, wide.astype(name), np.sort(x)[:-4:-1]]
    assert_results(engine(x, y, count), [*want, np.asarray(x.max())], tolerance=0)
    assert engine(*map(torch.from_numpy, (x, y, count))).b.tolist() == (x // y).tolist()
