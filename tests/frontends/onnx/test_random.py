from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support.onnx_models import one_node

import tensorglass as tg

NOISE = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 17]>
    noise (float[n] x) => (float[n] a, float[n] b) {
        a = RandomNormalLike <mean = 3.0, scale = 2.0> (x)
        b = RandomNormalLike <mean = 3.0, scale = 2.0> (x) }""")
X = np.zeros(8, np.float32)


def calls(engine, count):
    return [engine(X).a.tobytes() for _ in range(count)]


def test_normal_numbers_are_independent_across_elements_nodes_and_calls():
    engine, x = tg.compile(NOISE, seed=0), np.zeros(200_000, np.float32)
    (a, b), (later, _) = engine(x), engine(x)
    standard = (a.astype(float) - 3) / 2
    moments = [np.mean(standard**n) for n in range(1, 5)]
    assert np.all(np.abs(np.subtract(moments, [0, 1, 0, 3])) < [0.01, 0.015, 0.04, 0.1])
    assert np.abs(np.corrcoef([a, b, later, np.roll(a, 1)]) - np.eye(4)).max() < 0.01


def test_a_seed_repeats_the_calls_on_any_number_of_threads():
    first = calls(tg.compile(NOISE, seed=7), 3)
    assert len(set(first)) == 3 and calls(tg.compile(NOISE, seed=7), 3) == first
    others = [call for seed in (8, 2**64 - 1, None, None) for call in calls(tg.compile(NOISE, seed=seed), 3)]
    assert len({*first, *others}) == 15
    engine, x = tg.compile(NOISE, seed=7), np.zeros(100_000, np.float32)
    engine.threads = 1
    np.testing.assert_array_equal(engine(x).a, tg.compile(NOISE, seed=7)(x).a)


def test_threads_that_share_an_engine_share_out_its_calls():
    engine = tg.compile(NOISE, seed=1)
    with ThreadPoolExecutor(4) as pool:
        drawn = [call for each in pool.map(calls, [engine] * 4, [50] * 4) for call in each]
    assert sorted(drawn) == sorted(calls(tg.compile(NOISE, seed=1), 200))


@pytest.mark.parametrize("trust_code", [True, False])
def test_a_loaded_engine_goes_on_unless_it_gets_a_seed(trust_code, tmp_path):
    engine, path = tg.compile(NOISE, seed=5), tmp_path / "a.tg"
    first = calls(engine, 2)
    engine.save(path)
    assert calls(tg.load(path, trust_code=trust_code), 2) == calls(engine, 2)
    assert calls(tg.load(path, trust_code=trust_code, seed=5), 2) == first
    tg.compile(NOISE).save(path)
    assert calls(tg.load(path, trust_code=trust_code), 1) != calls(tg.load(path, trust_code=trust_code), 1)


def test_the_specializations_of_a_model_draw_from_one_sequence(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 17]>
        noise (float[n] x, int64[1] axes) => (float[?, ?] y) { a = Unsqueeze (x, axes)  y = RandomUniformLike (a) }""")
    want = tg.compile(one_node("RandomUniformLike", X)[0], seed=3)
    tg.compile(model, seed=np.int64(3)).save(path := tmp_path / "a.tg")
    for _ in range(2):
        engine = tg.load(path)
        for axis in 0, 1, 1, 0, 1:
            assert engine(X, np.array([axis])).tobytes() == want(X).tobytes()
        engine.save(path)


def test_a_refused_call_is_not_counted():
    engine = tg.compile(NOISE, seed=5)
    with pytest.raises(tg.InputError):
        engine(np.zeros((2, 2), np.float32))
    assert calls(engine, 1) == calls(tg.compile(NOISE, seed=5), 1)


def test_a_node_with_its_own_seed_repeats_whatever_the_engine_has():
    model, _ = one_node("RandomUniform", shape=[3, 4], seed=1.5)
    one, other = tg.compile(model), tg.compile(model, seed=3)
    first = one()
    assert np.array_equal(first, other()) and not np.array_equal(first, one())
    assert not np.array_equal(first, tg.compile(one_node("RandomUniform", shape=[3, 4], seed=2.5)[0])())


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_uniform_numbers_fill_their_range(dtype):
    model, feed = one_node("RandomUniformLike", np.zeros(100_000, dtype), low=-1.0, high=3.0)
    y = tg.compile(model, seed=0)(**feed)
    counts, _ = np.histogram(y.astype(float), 8, (-1, 3))
    assert y.dtype == dtype and y.max() < 3 and counts.sum() == y.size and np.abs(counts - 12_500).max() < 450


def test_bernoulli_and_multinomial_follow_their_probabilities():
    chances = np.float32([0, 0.1, 0.9, 1])
    model, feed = one_node("Bernoulli", np.tile(chances, (20_000, 1)))
    np.testing.assert_allclose(tg.compile(model, seed=0)(**feed).mean(0), chances, rtol=0.07)
    logits = np.float32([[-np.inf, 0, np.log(3), -np.inf], [500, 500, 500, 500]])
    y = tg.compile(one_node("Multinomial", logits, sample_size=20_000)[0], seed=0)(logits)
    shares = [np.bincount(row, minlength=4) / 20_000 for row in y]
    np.testing.assert_allclose(shares, [[0, 0.25, 0.75, 0], [0.25] * 4], rtol=0.05)
    assert y.dtype == np.int32


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "1", True])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(tg.OptionError, match="seed should be a whole number"):
        tg.compile(NOISE, seed=seed)
