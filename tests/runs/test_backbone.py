"""Run folders that name their frozen backbone by its hashes."""

import functools

import jax
import numpy as np
import pytest
import safetensors.numpy

import nonvacuous as nv
from nonvacuous.core.hashing import fingerprint
from tests.support import SMALL, diagonal, forge

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def pretrained(run):
    return jax.device_get(run.posterior.mean)


@pytest.fixture(scope="module")
def headed(pretrained, data):
    """A vote, since it has the frozen arrays in two of its files."""
    prior = nv.Prior.declared(pretrained, frozen="Dense_1")
    zeros = [np.zeros(8), np.zeros((6, 8))]
    return nv.deterministic.vote(
        SMALL, prior, diagonal(prior, zeros, zeros, index=150), data, key=KEY, members=2
    )


def stored_names(folder):
    return [name for path in folder.glob("*.safetensors") for name in safetensors.numpy.load_file(path)]


def test_it_is_left_out_and_taken_back_in_any_pytree(headed, pretrained, data, tmp_path):
    headed.save(tmp_path / "whole")
    headed.save(tmp_path / "named", backbone=pretrained)
    kept = [name for name in stored_names(tmp_path / "whole") if "Dense_1" not in name]
    assert sorted(stored_names(tmp_path / "named")) == sorted(kept)
    backbone = [KEY, *map(np.float64, pretrained["params"]["Dense_1"].values())]
    nv.load(tmp_path / "named", backbone=backbone).save(tmp_path / "again")
    for path in (tmp_path / "whole").iterdir():
        assert (tmp_path / "again" / path.name).read_bytes() == path.read_bytes()
    assert nv.verify(tmp_path / "named", model=SMALL, data=data, backbone=backbone).status == "verified"


def test_a_backbone_must_hold_every_frozen_array_even_for_a_whole_run(headed, pretrained, run, tmp_path):
    headed.save(tmp_path)
    bias = pretrained["params"]["Dense_1"]["bias"]
    for call in (functools.partial(headed.save, overwrite=True), nv.load, nv.verify):
        for backbone, message in ((bias, "lacks the frozen 3/"), ("weights.npz", "arrays, not a str")):
            with pytest.raises(nv.InputError, match=message):
                call(tmp_path, backbone=backbone)
    with pytest.raises(nv.InputError, match="no frozen arrays"):
        run.save(tmp_path, overwrite=True, backbone=pretrained)


def test_damage_is_seen_with_the_backbone_or_without(headed, pretrained, tmp_path):
    headed.save(tmp_path, backbone=pretrained)
    prior = tmp_path / "prior.safetensors"
    intact = prior.read_bytes()
    added = {"2/params/Dense_1/bias": np.ones(1, np.float32)}
    safetensors.numpy.save_file(safetensors.numpy.load(intact) | added, prior)
    assert nv.verify(tmp_path, backbone=pretrained).status == "failed"
    prior.write_bytes(intact)
    (tmp_path / "posterior.safetensors").write_text("junk")
    assert nv.verify(tmp_path).status == "failed"


def test_no_other_backbone_passes_for_it(headed, pretrained, data, tmp_path):
    headed.save(tmp_path, backbone=pretrained)
    with pytest.raises(nv.InputError, match="backbone="):
        nv.load(tmp_path)
    assert nv.load_summary(tmp_path).certificate == headed.certificate
    assert nv.verify(tmp_path, model=SMALL, data=data).status == "partial"
    other = np.nextafter(pretrained["params"]["Dense_1"]["kernel"], np.float32(9))
    backbone = [other, pretrained["params"]["Dense_1"]["bias"]]
    with pytest.raises(nv.InputError, match="lacks the frozen 3/params/Dense_1/kernel"):
        nv.verify(tmp_path, model=SMALL, data=data, backbone=backbone)

    def swap(record):
        for hashes in record["backbone"].values():
            hashes |= {name: fingerprint([other]) for name in hashes if name.endswith("kernel")}

    forge(tmp_path, swap)
    assert nv.verify(tmp_path, model=SMALL, data=data, backbone=backbone).status == "failed"
