import dataclasses
import errno
import json
import os
from typing import NamedTuple

import jax
import numpy as np
import pytest
import safetensors.numpy

import nonvacuous as nv
from tests.support import forge

KEY = jax.random.key(0)
FILES = ("certificate.json", "history.json", "prior.safetensors", "posterior.safetensors")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_loads_whole(run, folder):
    loaded = nv.load(folder)
    assert (loaded.certificate, loaded.history, loaded.notes) == (run.certificate, run.history, run.notes)
    assert jax.tree.structure(loaded.posterior) == jax.tree.structure(run.posterior)
    jax.tree.map(np.testing.assert_array_equal, loaded.posterior.sample(KEY), run.posterior.sample(KEY))
    loaded.save(folder.parent / "again")
    assert contents(folder.parent / "again") == contents(folder)


def test_the_record_has_its_documented_keys(folder):
    record = json.loads((folder / "certificate.json").read_text())
    assert (record["format"], record["kind"], record["inequality"]) == (3, "stochastic", "kl")
    keys = {"bound", "delta", "delta_monte_carlo", "n", "empirical_error", "trials", "kl", "selection_cost"}
    assert keys | {"assumptions"} < record.keys()


def test_a_run_is_overwritten_only_when_asked_and_other_files_stay(run, folder):
    (folder / "mine.txt").write_text("keep")
    before, changed = contents(folder), dataclasses.replace(run, notes={"new": np.float32(0.5)})
    with pytest.raises(nv.InputError, match="already holds"):
        changed.save(folder)
    assert contents(folder) == before
    changed.save(folder, overwrite=True)
    assert nv.load(folder).notes == {"new": 0.5}
    assert contents(folder).keys() == {*FILES, "mine.txt"}


def test_a_full_disk_leaves_the_old_run(run, folder, monkeypatch):
    before, calls = contents(folder), []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == len(FILES):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(nv.InputError, match="No space left"):
        dataclasses.replace(run, history=[]).save(folder, overwrite=True)
    assert contents(folder) == before


def test_what_cannot_be_saved_is_named(run, folder):
    other = dataclasses.replace(run.posterior, blocks=run.posterior.blocks[::-1])
    with pytest.raises(nv.InputError, match="another posterior"):
        nv.Run(run.certificate, other).save(folder / "a")
    with pytest.raises(nv.InputError, match="notes"):
        dataclasses.replace(run, notes={"code": print}).save(folder / "a")
    with pytest.raises(nv.InputError, match="Cannot write"):
        run.save(folder / "history.json" / "a")
    assert contents(folder).keys() == set(FILES)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda b: b[:-5], lambda _: b"\xff" * 99, lambda _: b"[]", lambda _: b"[" * 10**5, None],
)
def test_a_damaged_file_is_named(folder, name, damage):
    path = folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(nv.DamagedRunError, match=name):
        nv.load(folder)


def test_line_ends_and_a_byte_order_mark_are_no_damage(run, folder):
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert nv.load(folder).certificate == run.certificate


@pytest.mark.parametrize(
    ("file", "name", "array", "message"),
    [
        ("prior", "0/params/Dense_0/bias", np.zeros((10**15, 0), np.float32), "is empty"),
        ("prior", "0/params/Dense_0/bias", np.full(8, np.inf, np.float32), "not finite"),
        ("posterior", "0/basis", np.zeros((7, 1000), np.float32), "basis cannot have"),
    ],
)
def test_an_impossible_array_is_named_before_any_work_on_it(folder, file, name, array, message):
    path = folder / f"{file}.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()) | {name: array}, path)
    with pytest.raises(nv.DamagedRunError, match=message):
        nv.load(folder)


def test_other_folders_are_named(folder):
    with pytest.raises(nv.InputError, match=r"not a run folder.*Did you mean .*run\?"):
        nv.load(folder.parent)
    forge(folder, lambda record: record.update(format=4))
    with pytest.raises(nv.InputError, match="newer release"):
        nv.load(folder)


class Pair(NamedTuple):
    w: object
    b: object


@pytest.mark.parametrize(
    ("make", "plain"),
    [(lambda w, b: [{"a/b": w, "a": {3: (b, None)}}], True), (Pair, False)],
    ids=["plain", "class"],
)
def test_any_pytree(tmp_path, data, make, plain):
    def model(params, x):
        b, w = sorted(jax.tree.leaves(params), key=np.ndim)
        return x @ w + b

    prior = nv.Prior.at_init(lambda key: make(jax.random.normal(key, (6,)), 0.0), jax.random.PRNGKey(0))
    nv.deterministic.holdout(model, prior, data).save(tmp_path)
    like = None if plain else prior.mean
    assert jax.tree.structure(nv.load(tmp_path, like=like).prior.mean) == jax.tree.structure(prior.mean)
    assert nv.verify(tmp_path, data=data).status == "partial"
    assert nv.verify(tmp_path, model=model, data=data, like=like, key=KEY)
    if not plain:
        with pytest.raises(nv.InputError, match="like="):
            nv.load(tmp_path)
