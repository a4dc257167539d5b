import errno
import functools
import os
import signal
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import nonvacuous as nv
from nonvacuous.bounds.relaxations import catoni_at
from nonvacuous.core import programs
from nonvacuous.core.devices import Devices
from nonvacuous.core.hashing import checksum
from nonvacuous.training import checkpoint
from nonvacuous.training import features as precomputed
from tests.support import SETTINGS, SMALL, blobs, column_by_callback

pytestmark = pytest.mark.versions

KEY = jax.random.key(0)
NAME = "pac-bayes-training.safetensors"
# The end of the call of compiled code that passes step 100.
INTERRUPTED_AT = 113


def interrupt_after(steps):
    def progress(update):
        if update.done >= steps:
            raise KeyboardInterrupt

    return progress


@pytest.fixture
def interrupted(prior, data, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint.Checkpoint, "due", lambda self: True)
    with pytest.raises(KeyboardInterrupt):
        nv.fit(SMALL, prior, data, key=KEY, **SETTINGS, checkpoint=tmp_path, progress=interrupt_after(100))
    return tmp_path


def assert_resumes_to(run, data, folder, key=KEY):
    updates = []
    posterior, history = nv.fit(
        SMALL, run.prior, data, key=key, **SETTINGS, checkpoint=folder, progress=updates.append
    )
    assert updates[0].done > 0
    assert (posterior.fingerprint(), history) == (run.posterior.fingerprint(), run.history)
    assert not list(folder.glob(".*"))
    return updates[0].done


def test_an_interrupted_run_resumes_to_the_same_bits(run, data, interrupted):
    assert assert_resumes_to(run, data, interrupted, jax.random.PRNGKey(0)) == INTERRUPTED_AT
    assert assert_resumes_to(run, data, interrupted) == SETTINGS["steps"]


KILLED = """
import os, signal, sys, jax, nonvacuous as nv
from nonvacuous.training.checkpoint import Checkpoint
from tests.support import SETTINGS, SMALL, blobs

Checkpoint.due, writes = lambda self: True, []
os.fsync = lambda file: len(writes) == 3 and os.kill(os.getpid(), signal.SIGKILL) or writes.append(file)
prior = nv.Prior.at_init(SMALL, jax.random.key(0), input_shape=(6,))
nv.fit(SMALL, prior, blobs(403), key=jax.random.key(0), **SETTINGS, checkpoint=sys.argv[1])
"""


@pytest.mark.slow
def test_a_process_killed_during_a_write_leaves_its_last_checkpoint_and_no_lock(
    run, data, tmp_path, pytestconfig
):
    # It runs in a terminal, and is resumed without one.
    ours, terminal = os.openpty()
    command, environment = [sys.executable, "-c", KILLED, tmp_path], os.environ | {"TERM": "xterm"}
    with os.fdopen(ours), os.fdopen(terminal):
        ended = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, stdout=terminal)
    assert ended.returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".*.part"))
    assert assert_resumes_to(run, data, tmp_path) == run.history[2]["step"]


def test_a_full_disk_leaves_the_last_checkpoint(run, data, interrupted, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(nv.InputError, match="No space left"):
            nv.fit(SMALL, run.prior, data, key=KEY, **SETTINGS, checkpoint=interrupted)
    assert assert_resumes_to(run, data, interrupted) == INTERRUPTED_AT


def negated(params, x):
    return -SMALL.apply(params, x)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"data": blobs(403, seed=1)}, "data differs"),
        ({"key": jax.random.key(1)}, "key differs"),
        ({"steps": 401}, r"number of steps differs \(400 then, 401 now\)"),
        ({"batch_size": 49}, "batch size"),
        ({"loss": "logistic"}, "loss differs"),
        ({"optimizer": optax.adam(optax.warmup_cosine_decay_schedule(0, 0.1, 20, 399))}, "optimiser"),
        ({"optimizer": optax.sgd(0.1)}, "for optimiser differs"),
        ({"model": negated}, "model"),
    ],
)
def test_other_settings_are_refused_with_the_reason(prior, data, interrupted, changes, reason):
    before = (interrupted / NAME).read_bytes()
    with pytest.raises(nv.InputError, match=reason):
        nv.fit(
            **{"model": SMALL, "prior": prior, "data": data, "key": KEY, **SETTINGS, **changes},
            checkpoint=interrupted,
        )
    assert (interrupted / NAME).read_bytes() == before


def test_a_rate_that_the_optimiser_keeps_in_its_state_is_compared(prior, data, tmp_path):
    def train(rate):
        optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=rate)
        return nv.train(SMALL, prior, data, key=KEY, epochs=2, optimizer=optimizer, checkpoint=tmp_path)[1]

    assert train(0.1) == train(0.1)
    with pytest.raises(nv.InputError, match="optimiser's first state differs"):
        train(0.001)


def test_catonis_beta_is_compared(prior, data, tmp_path):
    nv.fit(SMALL, prior, data, key=KEY, steps=2, inequality=catoni_at(0.5), checkpoint=tmp_path)
    with pytest.raises(nv.InputError, match=r"beta differs \(0.5 then, 2.0 now\)"):
        nv.fit(SMALL, prior, data, key=KEY, steps=2, inequality=catoni_at(2), checkpoint=tmp_path)


def test_a_divergence_names_the_checkpoint_that_is_in_the_way(prior, data, tmp_path):
    sudden = optax.sgd(lambda step: jax.numpy.where(step < 7, 0.01, np.nan))
    with pytest.raises(nv.DivergenceError, match=r"delete .*sgd\.safetensors"):
        nv.train(SMALL, prior, data, key=KEY, epochs=3, optimizer=sudden, checkpoint=tmp_path)


def test_an_upgrade_of_the_libraries_does_not_orphan_a_checkpoint(run, data, interrupted, monkeypatch):
    monkeypatch.setattr(checkpoint, "versions", lambda: {"jax": "99"})
    monkeypatch.setattr(programs, "checksum", lambda value: checksum(["traced in another way", value]))
    with pytest.raises(nv.InputError, match="model, loss or optimiser differs"):
        nv.fit(negated, run.prior, data, key=KEY, **SETTINGS, checkpoint=interrupted)
    assert_resumes_to(run, data, interrupted)


def test_models_that_differ_only_inside_a_callback(data, tmp_path):
    prior, updates = nv.Prior.declared([np.ones((1, 1))]), []
    train = functools.partial(nv.train, prior=prior, data=data, key=KEY, epochs=2, checkpoint=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train(column_by_callback(0), progress=interrupt_after(1))
    with pytest.raises(nv.InputError, match="model, loss or optimiser differs"):
        train(column_by_callback(1))
    train(column_by_callback(0), progress=updates.append)
    assert updates[0].done > 0


def test_a_start_does_not_pass_for_a_variance(prior, data, tmp_path):
    values = jax.tree.map(lambda leaf: leaf + 0.01, prior.mean)
    fit = functools.partial(nv.fit, SMALL, prior, data, key=KEY, **SETTINGS, checkpoint=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(start=values, progress=interrupt_after(1))
    with pytest.raises(nv.InputError, match="start given differs"):
        fit(variance=values)


def test_a_prior_that_another_device_drew_resumes_and_another_prior_does_not(prior, data, interrupted):
    def fit(factor):
        drawn = prior.resealed(mean=jax.tree.map(lambda leaf: leaf * np.float32(factor), prior.mean))
        assert drawn.fingerprint() != prior.fingerprint()
        nv.fit(SMALL, drawn, data, key=KEY, **SETTINGS, checkpoint=interrupted, progress=updates.append)

    updates = []
    with pytest.raises(nv.InputError, match="prior differs"):
        fit(1.01)
    fit(1 + 1e-6)
    assert updates[0].done >= 100


def test_a_fixed_front_is_known_by_its_code_and_its_inputs_and_not_by_its_features(
    prior, data, tmp_path, monkeypatch
):
    frozen, updates, hosts = nv.Prior.declared(prior.mean, frozen=["Dense_0"]), [], []
    fit = functools.partial(nv.fit, prior=frozen, key=KEY, steps=10, checkpoint=tmp_path)
    monkeypatch.setattr(Devices, "spans_hosts", property(lambda self: True))
    monkeypatch.setattr(Devices, "from_leader", lambda self, *message: message)
    monkeypatch.setattr(Devices, "check_same_on_all_hosts", lambda self, facts: hosts.append(facts))
    with pytest.raises(KeyboardInterrupt):
        fit(SMALL, data=data, progress=interrupt_after(1))

    def rounded_otherwise(*arguments, features=precomputed._features):
        return jax.tree.map(lambda leaf: leaf * (1 + 1e-3), features(*arguments))

    monkeypatch.setattr(precomputed, "_features", rounded_otherwise)
    fit(SMALL, data=data, progress=updates.append)
    assert updates[0].done > 0
    assert hosts[0] == hosts[1]
    with pytest.raises(nv.InputError, match="data differs"):
        fit(SMALL, data=(2 * data[0], data[1]))
    with pytest.raises(nv.InputError, match="model differs"):
        fit(lambda params, x: SMALL.apply(params, 2 * x), data=data)


def test_two_runs_cannot_share_a_folder(prior, data, tmp_path):
    def start_another(update):
        nv.fit(SMALL, prior, data, key=KEY, **SETTINGS, checkpoint=tmp_path)

    with pytest.raises(nv.InputError, match="Another run is using"):
        nv.fit(SMALL, prior, data, key=KEY, **SETTINGS, checkpoint=tmp_path, progress=start_another)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-1], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b.replace(b"epoch", b"epocH", 1)],
)
def test_a_damaged_checkpoint_is_named(prior, data, interrupted, damage):
    (interrupted / NAME).write_bytes(damage((interrupted / NAME).read_bytes()))
    with pytest.raises(nv.DamagedRunError, match=f"{NAME}.*delete it"):
        nv.fit(SMALL, prior, data, key=KEY, **SETTINGS, checkpoint=interrupted)


@pytest.mark.parametrize("x64", [False, True])
def test_an_optimiser_state_with_a_key_and_bfloat16(prior, data, tmp_path, x64):
    optimizer = optax.chain(
        optax.add_noise(0.01, 0.5, key=KEY), optax.sgd(0.1, 0.9, accumulator_dtype="bfloat16")
    )
    train = functools.partial(nv.train, SMALL, prior, data, key=KEY, optimizer=optimizer, epochs=3)
    with jax.enable_x64(x64):
        with pytest.raises(KeyboardInterrupt):
            train(checkpoint=tmp_path, progress=interrupt_after(1))
        jax.tree.map(np.testing.assert_array_equal, train(checkpoint=tmp_path), train())
