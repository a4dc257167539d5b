import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nonvacuous as nv
from tests.support import SMALL, blobs

KEY = jax.random.key(0)
TEST = blobs(403, seed=1)


def interrupt(update):
    if update.done:
        raise KeyboardInterrupt


def make_nnx(key):
    return nnx.Linear(6, 1, rngs=nnx.Rngs(key))


def make_equinox(key):
    return eqx.nn.Linear(6, 1, key=key)


@pytest.fixture(scope="module")
def saved(data, tmp_path_factory):
    """A run that was interrupted and resumed, its folder, and the resumed call's first progress."""
    out, updates = tmp_path_factory.mktemp("proved"), []
    with pytest.raises(KeyboardInterrupt):
        nv.prove(SMALL, data, key=KEY, test=TEST, out=out, progress=interrupt)
    assert (out / "unfinished-run/pac-bayes-training.safetensors").exists()
    return nv.prove(SMALL, data, key=KEY, test=TEST, out=out, progress=updates.append), out, updates[0]


def test_it_resumes_to_what_an_uninterrupted_call_gives(saved, data):
    run, out, first_update = saved
    assert run.certificate == nv.prove(SMALL, data, key=KEY).certificate
    assert first_update.done > 0
    assert not (out / "unfinished-run").exists()


def test_the_test_error_is_that_of_whole_draws(saved):
    run = saved[0]
    x, y = TEST
    outputs = jax.jit(jax.vmap(lambda key: SMALL.apply(run.posterior.sample(key), x)))(
        jax.random.split(KEY, 300)
    )
    assert run.notes["test_error"] == pytest.approx(
        np.mean((np.asarray(outputs)[..., 0] > 0) != y), abs=0.005
    )


def test_a_finished_run_is_kept(saved, data):
    run, out, _ = saved
    assert (
        nv.prove(SMALL, data, key=KEY, test=TEST, out=out, progress=interrupt).certificate == run.certificate
    )


@pytest.mark.parametrize(
    "other",
    [
        {"model": nv.MLP((8,), scale=2.0)},
        {"data": TEST},
        {"key": jax.random.key(1)},
        {"risk": nv.risks.balanced_error()},
        {"groups": np.arange(403) // 2},
        {"delta": 0.01},
        {"test": None},
    ],
    ids=lambda other: next(iter(other)),
)
def test_another_run_in_the_folder_is_refused(saved, data, other):
    arguments = {"model": SMALL, "data": data, "key": KEY, "test": TEST} | other
    with pytest.raises(nv.InputError, match="is from another run"):
        nv.prove(**arguments, out=saved[1])


def test_an_own_loss_that_was_edited_is_another_run(data, tmp_path, monkeypatch):
    def stop_with_a_checkpoint(*arguments, checkpoint, **options):
        (checkpoint / "pac-bayes-training.safetensors").touch()
        raise KeyboardInterrupt

    def risk(factor):
        """Near outputs of 0, both are at their cap."""
        return nv.risks.custom(lambda outputs, y: factor * jnp.abs(outputs[0] - y - 9), maximum=1, name="far")

    monkeypatch.setattr("nonvacuous.pipeline.fit", stop_with_a_checkpoint)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            nv.prove(SMALL, data, key=KEY, risk=risk(1), out=tmp_path)
    with pytest.raises(nv.InputError, match="loss differs"):
        nv.prove(SMALL, data, key=KEY, risk=risk(2), out=tmp_path)


def test_a_model_with_a_callback_cannot_be_told_from_a_stored_one(data, tmp_path):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
            return nn.Dense(1)(jax.pure_callback(np.asarray, shape, x, vmap_method="expand_dims"))

    with pytest.raises(nv.InputError, match="cannot be compared"):
        nv.prove(Net(), data, key=KEY, out=tmp_path)


@pytest.mark.parametrize("make", [make_nnx, make_equinox])
def test_a_function_that_makes_a_module_is_certified_and_kept(make, data, tmp_path):
    run = nv.prove(make, data, key=KEY, out=tmp_path)
    kept = nv.prove(make, data, key=KEY, out=tmp_path, progress=interrupt)
    assert kept.certificate == run.certificate
    assert jax.tree.structure(kept.prior.mean) == jax.tree.structure(run.prior.mean)
    assert (
        np.mean(nv.predict(make(KEY), kept.posterior, TEST[0], key=KEY) != TEST[1])
        < run.certificate.bound
        < 0.2
    )


@pytest.mark.parametrize("make", [make_nnx, make_equinox])
def test_weights_that_may_have_been_trained_are_refused(make, data):
    instance = make(KEY)
    with pytest.raises(nv.InputError, match="already holds weights"):
        nv.prove(instance, data, key=KEY)
    with pytest.raises(nv.InputError, match="same weights"):
        nv.prove(lambda key: instance, data, key=KEY)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"model": "mlp"}, "not a str"),
        ({"model": lambda key: [jax.random.normal(key, (6, 1))]}, "gives a list"),
        ({"model": nv.MLP}, r"such as MLP\(\)"),
        ({"model": lambda key: SMALL}, "Pass the module itself"),
        ({"model": lambda params, x: x @ params}, "Calling this one with a key fails"),
        ({"delta": 2}, "delta"),
        ({"test": (TEST[0], TEST[1] + 1)}, "label"),
        ({"data": (np.repeat(TEST[0], 2, axis=0), np.repeat(TEST[1], 2))}, "repeat the features"),
    ],
)
def test_bad_input_is_refused_before_training(data, bad, message, tmp_path):
    arguments = {"model": SMALL, "data": data, "key": KEY} | bad
    with pytest.raises(nv.InputError, match=message):
        nv.prove(**arguments, out=tmp_path / "run", progress=interrupt)
    assert not list(tmp_path.iterdir())
