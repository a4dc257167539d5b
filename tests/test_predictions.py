"""Certified predictors under `jit`, and exported to run without this package."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import stats

import nonvacuous as nv
from nonvacuous import deterministic
from tests.support import SMALL

KEY = jax.random.key(0)
pytestmark = pytest.mark.versions


def any_batch(*shape):
    return jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), np.float32)


def test_predict_gives_the_same_under_jit(run, data):
    def predict(posterior, x, key):
        return nv.predict(SMALL, posterior, x, key=key, risk=nv.risks.absolute(1))

    plain = predict(run.posterior, data[0], KEY)
    assert not np.allclose(plain, predict(run.posterior, data[0], jax.random.key(1)))
    for compiled in (
        jax.jit(predict)(run.posterior, data[0], KEY),
        jax.jit(lambda: predict(run.posterior, data[0], KEY))(),
    ):
        np.testing.assert_allclose(compiled, plain, rtol=1e-4, atol=1e-5)


def test_under_jit_a_row_that_is_not_finite_gets_no_answer(run, data):
    x = np.array(data[0][:4])
    x[1, 0], x[2, 3] = np.nan, np.inf
    ordinary = deterministic.holdout(SMALL, run.prior, data)
    classes = jax.jit(lambda x: nv.predict(SMALL, run.posterior, x, key=KEY))
    for predict in (classes, jax.jit(lambda x: deterministic.predict(SMALL, ordinary, x))):
        first, _, _, last = predict(data[0][:4]).tolist()
        assert predict(x).tolist() == [first, -1, -1, last]
    shares = jax.jit(lambda x: nv.predict(SMALL, run.posterior, x, key=KEY, frequencies=2).frequencies)(x)
    assert np.isnan(shares).all(axis=1).tolist() == [False, True, True, False]


def test_a_list_of_rows_is_one_array(run, data):
    expected = nv.predict(SMALL, run.posterior, data[0], key=KEY)
    for rows in (list(data[0]), data[0].tolist()):
        np.testing.assert_array_equal(nv.predict(SMALL, run.posterior, rows, key=KEY), expected)


def test_a_tuple_of_rows_is_refused_with_how_it_was_read(run, data):
    with pytest.raises(nv.InputError, match="tuple was read as a pytree"):
        nv.predict(SMALL, run.posterior, tuple(data[0][:3]), key=KEY)


def test_predictions_err_as_often_as_the_certificate_says_and_follow_their_key(run, data):
    x, y = data
    by_seed = np.array([nv.predict(SMALL, run.posterior, x, key=jax.random.key(seed)) for seed in range(20)])
    assert np.mean(by_seed != y) == pytest.approx(run.certificate.empirical_error, abs=0.005)
    assert (by_seed[0] == nv.predict(SMALL, run.posterior, x, key=KEY)).all()
    assert (by_seed[0] != by_seed[1]).any()


def test_each_row_gets_weights_of_its_own(run):
    undecided = np.zeros((403, 6), np.float32)
    assert 0 < nv.predict(SMALL, run.posterior, undecided, key=KEY).mean() < 1


def test_frequencies_are_those_of_whole_draws_and_are_marked(run, data):
    x = data[0][:20] / 8
    found = nv.predict(SMALL, run.posterior, x, key=KEY, frequencies=2000)
    draws = jax.jit(jax.vmap(lambda key: SMALL.apply(run.posterior.sample(key), x)[:, 0] > 0))
    ones = draws(jax.random.split(KEY, 2000)).mean(axis=0)
    assert np.ptp(ones) > 0.5
    np.testing.assert_allclose(found.frequencies, np.column_stack([1 - ones, ones]), atol=0.06)
    assert repr(found).startswith("Uncertified(")
    with pytest.raises(nv.InputError, match="counts classes"):
        nv.predict(SMALL, run.posterior, x, key=KEY, frequencies=5, risk=nv.risks.squared(1))


@pytest.mark.parametrize(
    "model", [nv.CNN((2,), (), size=3, pool=1), nv.FilterBank(upright=True)], ids=["CNN", "bank"]
)
@pytest.mark.slow
def test_a_model_of_images_exports_for_any_batch_size(model):
    x = np.random.default_rng(0).uniform(size=(5, 12, 12)).astype(np.float32)
    prior = nv.Prior.at_init(model, KEY, input_shape=(12, 12))
    objective = nv.objective(model, prior, (np.tile(x, (2, 1, 1)), np.arange(10) % 2), basis=None)
    posterior = objective.posterior(*objective.init())
    predict = jax.jit(lambda x, key: nv.predict(model, posterior, x, key=key, risk=nv.risks.absolute(1)))
    exported = jax.export.export(predict)(any_batch(12, 12), KEY)
    copies = np.tile(x[:1], (500, 1, 1))
    whole = jax.jit(jax.vmap(lambda key: model.apply(posterior.sample(key), x[:1])[0, 0]))(
        jax.random.split(KEY, 500)
    )
    assert stats.ks_2samp(exported.call(copies, KEY), whole).pvalue > 1e-3


def test_exported_predictors_run_without_this_package(run, data, tmp_path):
    parts = (SMALL, run.prior, run.posterior, data)
    vote = deterministic.vote(*parts, key=KEY, members=3)
    predictors = {
        "stochastic": lambda x, key: nv.predict(SMALL, run.posterior, x, key=key),
        "vote": lambda x, key: deterministic.predict(SMALL, vote, x),
    }
    for name, predict in predictors.items():
        (tmp_path / name).write_bytes(jax.export.export(jax.jit(predict))(any_batch(6), KEY).serialize())
    np.save(tmp_path / "x.npy", data[0])
    code = f"""
import sys; sys.modules["nonvacuous"] = sys.modules["flax"] = None
import jax, numpy as np
x, key = np.load("x.npy"), jax.random.key(0)
for name in {list(predictors)}:
    call = jax.export.deserialize(bytearray(open(name, "rb").read())).call
    np.save(name, call(x, key))
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    for name, predict in predictors.items():
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), predict(data[0], KEY))
