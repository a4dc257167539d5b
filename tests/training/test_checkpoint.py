"""An interrupted run resumes to the same bits, and no other run resumes from its checkpoint."""

import errno
import os
import platform
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import nonvacuous as nv
from nonvacuous.bounds.relaxations import catoni_at
from nonvacuous.training import checkpoint
from nonvacuous.training.precompute import on_precomputed_features
from tests.support import SETTINGS, SMALL, blobs, column_by_callback

pytestmark = pytest.mark.versions

KEY = jax.random.key(0)
NAME = "sgd.safetensors"
# The first checkpoint is written after one epoch: of 403 rows in batches of 100.
FIRST_WRITE = 5


def interrupt(update):
    if update.done:
        raise KeyboardInterrupt


def resumed_at(function, *arguments, **options):
    """The step that a call starts from, and what it returns."""
    updates = []
    result = function(*arguments, **options, progress=updates.append)
    return updates[0].done, result


@pytest.fixture(scope="module")
def train(prior, data):
    def call(**changes):
        return nv.train(**{"model": SMALL, "prior": prior, "data": data, "key": KEY, "epochs": 3, **changes})

    return call


@pytest.fixture
def interrupted(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=tmp_path, progress=interrupt)
    return tmp_path


def assert_resumes(train, folder):
    step, result = resumed_at(train, checkpoint=folder)
    assert step == FIRST_WRITE
    jax.tree.map(np.testing.assert_array_equal, result, train())
    assert not list(folder.glob(".*"))


@pytest.fixture(scope="module")
def interrupted_fit(prior, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    with pytest.raises(KeyboardInterrupt):
        nv.fit(SMALL, prior, data, key=KEY, **SETTINGS, checkpoint=folder, progress=interrupt)
    return folder


def test_an_interrupted_fit_resumes_to_the_same_bits(run, data, interrupted_fit, tmp_path):
    folder = shutil.copytree(interrupted_fit, tmp_path / "copy")
    for key, expected in ((jax.random.PRNGKey(0), run.history[0]["step"]), (KEY, SETTINGS["steps"])):
        step, (posterior, history) = resumed_at(
            nv.fit, SMALL, run.prior, data, key=key, **SETTINGS, checkpoint=folder
        )
        assert step == expected
        assert posterior.fingerprint() == run.posterior.fingerprint()
        assert history == run.history


KILLED = """
import os, signal, sys, jax, nonvacuous as nv
from tests.support import SMALL, blobs

writes = []

def fsync(file):
    if writes:
        os.kill(os.getpid(), signal.SIGKILL)
    writes.append(file)

os.fsync = fsync
prior = nv.Prior.at_init(SMALL, jax.random.key(0), input_shape=(6,))
nv.train(SMALL, prior, blobs(403), key=jax.random.key(0), epochs=3, checkpoint=sys.argv[1])
"""


@pytest.mark.slow
def test_a_process_killed_during_a_write_leaves_its_last_checkpoint_and_no_lock(
    train, tmp_path, pytestconfig
):
    ended = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=pytestconfig.rootpath)
    assert ended.returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".*.part"))
    assert_resumes(train, tmp_path)


def test_a_full_disk_leaves_the_last_checkpoint(train, interrupted, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(nv.InputError, match="No space left"):
            train(checkpoint=interrupted)
    assert_resumes(train, interrupted)


def negated(params, x):
    return -SMALL.apply(params, x)


def test_other_settings_are_refused_with_the_reason(train, interrupted):
    before = (interrupted / NAME).read_bytes()
    for changes, reason in [
        ({"data": blobs(403, seed=1)}, "data differs"),
        ({"key": jax.random.key(1)}, "key differs"),
        ({"epochs": 4}, r"number of steps differs \(13 then, 17 now\)"),
        ({"batch_size": 99}, "batch size differs"),
        ({"optimizer": optax.sgd(0.011, momentum=0.9)}, "for optimiser differs"),
        ({"optimizer": optax.sgd(0.01)}, "for optimiser differs"),
        ({"model": negated}, "for model differs"),
    ]:
        with pytest.raises(nv.InputError, match=reason):
            train(checkpoint=interrupted, **changes)
    assert (interrupted / NAME).read_bytes() == before


def test_another_loss_is_refused(prior, data, interrupted_fit):
    with pytest.raises(nv.InputError, match="loss differs"):
        nv.fit(SMALL, prior, data, key=KEY, **SETTINGS, loss="logistic", checkpoint=interrupted_fit)


def test_a_start_does_not_pass_for_a_variance_nor_one_beta_for_another(data, tmp_path):
    def fit(beta, **options):
        prior = nv.Prior.declared([np.ones((6, 1))])
        options |= {"key": KEY, "steps": 1, "basis": None, "checkpoint": tmp_path}
        nv.fit(lambda params, x: x @ params[0], prior, data, inequality=catoni_at(beta), **options)

    values = [np.full((6, 1), 1.1)]
    fit(0.5, start=values)
    with pytest.raises(nv.InputError, match="start given differs"):
        fit(0.5, variance=values)
    with pytest.raises(nv.InputError, match=r"beta differs \(0.5 then, 2.0 now\)"):
        fit(2, start=values)


def test_a_rate_that_the_optimiser_keeps_in_its_state_is_compared(train, tmp_path):
    def history(rate):
        return train(optimizer=optax.inject_hyperparams(optax.sgd)(learning_rate=rate), checkpoint=tmp_path)[
            1
        ]

    assert history(0.1) == history(0.1)
    with pytest.raises(nv.InputError, match="optimiser's first state differs"):
        history(0.001)


def test_a_divergence_names_the_checkpoint_that_is_in_the_way(train, tmp_path):
    sudden = optax.sgd(lambda step: jax.numpy.where(step < 7, 0.01, np.nan))
    with pytest.raises(nv.DivergenceError, match=r"delete .*sgd\.safetensors"):
        train(optimizer=sudden, checkpoint=tmp_path)


def upgrade(monkeypatch, library):
    upgraded = {**checkpoint.versions(), library: "99"}
    monkeypatch.setattr(checkpoint, "versions", lambda: upgraded)


@pytest.mark.parametrize("library", ["numpy", "python"])
def test_an_upgrade_that_changes_no_trace_hides_no_other_optimiser(train, interrupted, monkeypatch, library):
    upgrade(monkeypatch, library)
    with pytest.raises(nv.InputError, match="optimiser differs"):
        train(optimizer=optax.sgd(0.5, momentum=0.9), checkpoint=interrupted)


def test_after_an_upgrade_the_settings_decide(train, interrupted, monkeypatch):
    def traced_in_another_way(params, x):
        return SMALL.apply(params, x) + 0

    upgrade(monkeypatch, "jax")
    with pytest.raises(nv.InputError, match="key differs"):
        train(key=jax.random.key(1), checkpoint=interrupted)
    with pytest.raises(nv.InputError, match="another model or optimiser"):
        train(optimizer=optax.adam(0.1), checkpoint=interrupted)
    assert resumed_at(train, model=traced_in_another_way, checkpoint=interrupted)[0] == FIRST_WRITE


@pytest.mark.parametrize("upgraded", [False, True])
def test_a_model_with_a_callback_never_takes_up_a_checkpoint(train, tmp_path, monkeypatch, upgraded):
    prior = nv.Prior.declared([np.ones((1, 1))])
    train(model=column_by_callback(0), prior=prior, checkpoint=tmp_path)
    if upgraded:
        upgrade(monkeypatch, "jax")
    with pytest.warns(UserWarning, match="starts again.*callback"):
        step, _ = resumed_at(train, model=column_by_callback(1), prior=prior, checkpoint=tmp_path)
    assert step == 0


def test_only_another_device_may_draw_other_bits_from_the_same_key(train, prior, interrupted, monkeypatch):
    rounded = prior.resealed(mean=jax.tree.map(lambda leaf: leaf * np.float32(1 + 1e-6), prior.mean))
    with pytest.raises(nv.InputError, match="prior differs"):
        train(prior=rounded, checkpoint=interrupted)
    monkeypatch.setattr(platform, "machine", lambda: "another processor")
    with pytest.raises(nv.InputError, match="prior differs"):
        train(prior=nv.Prior.at_init(SMALL, jax.random.key(1), input_shape=(6,)), checkpoint=interrupted)
    assert resumed_at(train, prior=rounded, checkpoint=interrupted)[0] == FIRST_WRITE


def test_a_fixed_front_is_known_by_its_code_and_its_inputs_and_not_by_its_features(
    train, prior, data, tmp_path, monkeypatch
):
    options = {"prior": nv.Prior.declared(prior.mean, frozen=["Dense_0"]), "checkpoint": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        train(**options, progress=interrupt)
    with pytest.raises(nv.InputError, match="data differs"):
        train(**options, data=(2 * data[0], data[1]))
    with pytest.raises(nv.InputError, match="for model differs"):
        train(**options, model=lambda params, x: SMALL.apply(params, 2 * x))

    def rounded_otherwise(*arguments):
        network, examples = on_precomputed_features(*arguments)
        return network, examples._replace(x=examples.x * np.float32(1.001))

    monkeypatch.setattr("nonvacuous.training.sgd.on_precomputed_features", rounded_otherwise)
    assert resumed_at(train, **options)[0] == FIRST_WRITE


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with pytest.raises(nv.InputError, match="Another run is using"):
        train(checkpoint=tmp_path, progress=lambda update: train(checkpoint=tmp_path))


def test_a_damaged_checkpoint_is_named(train, interrupted):
    whole = (interrupted / NAME).read_bytes()
    for damaged in (whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1]), whole.replace(b"epoch", b"epocH", 1)):
        (interrupted / NAME).write_bytes(damaged)
        with pytest.raises(nv.DamagedRunError, match=f"{NAME}.*delete it"):
            train(checkpoint=interrupted)


def test_an_optimiser_state_with_a_key_and_bfloat16_in_64_bit_mode(train, tmp_path):
    optimizer = optax.chain(
        optax.add_noise(0.01, 0.5, key=KEY), optax.sgd(0.1, 0.9, accumulator_dtype="bfloat16")
    )
    with jax.enable_x64(True):
        with pytest.raises(KeyboardInterrupt):
            train(optimizer=optimizer, checkpoint=tmp_path, progress=interrupt)
        step, result = resumed_at(train, optimizer=optimizer, checkpoint=tmp_path)
        assert step == FIRST_WRITE
        jax.tree.map(np.testing.assert_array_equal, result, train(optimizer=optimizer))
