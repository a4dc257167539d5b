"""recheck.py agrees with honest certificates, and with no others."""

import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nonvacuous as nv
import recheck
from tests.support import RESULTS, ROOT, forge

QUICK = ["--draws", "3", "--seed", "0"]


@pytest.fixture(scope="module")
def mnist():
    return recheck.read_mnist(ROOT / "nonvacuous/datasets/mnist_files")


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    """A run of today's code, with eight hidden units in place of T-600's 600."""
    model = nv.MLP((8,))
    key = jax.random.key(0)
    data, _ = nv.binary_mnist()
    prior = nv.Prior.at_init(model, key, input_shape=(784,), candidates=12)
    posterior, _ = nv.fit(model, prior, data.take(slice(1000)), key=key, steps=100, basis=nv.Eigenbasis(16))
    certificate = nv.certify(model, prior, posterior, data, key=key, trials=1)
    folder = tmp_path_factory.mktemp("recheck") / "run"
    nv.Run(certificate, posterior).save(folder)
    return folder


@pytest.fixture
def copy(honest, tmp_path):
    return shutil.copytree(honest, tmp_path / "run")


@pytest.fixture
def disagreements(mnist, monkeypatch, capsys):
    """Rechecks a folder, and returns the names of the steps that disagree."""
    monkeypatch.setattr(recheck, "read_mnist", lambda folder: mnist)

    def run(folder):
        status = recheck.main([str(folder), *QUICK])
        names = re.findall(r"^DISAGREES (.{23})", capsys.readouterr().out, re.MULTILINE)
        assert status == (1 if names else 0)
        return {name.strip() for name in names}

    return run


def test_the_committed_t600_is_confirmed_without_jax_or_the_library():
    command = [sys.executable, "-Xutf8", "-Ximporttime", "recheck.py", RESULTS / "table/tight/T-600", *QUICK]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Every step agrees" in done.stdout
    assert "Not checked" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert imported & {"numpy", "jax", "nonvacuous", "safetensors"} == {"numpy"}


def test_a_new_run_is_confirmed(honest, disagreements):
    assert disagreements(honest) == set()


@pytest.mark.parametrize(
    ("figure", "factor", "steps"),
    [
        ("bound", 0.999, {"Bound"}),
        ("delta", 0.9, {"Bound"}),
        ("kl", 0.999, {"KL"}),
        ("selection_cost", 0.9, {"Selection cost"}),
        ("n", 2, {"Examples"}),
        ("errors", 0.7, {"Error", "Bound"}),
    ],
)
def test_a_false_figure_is_named(copy, disagreements, figure, factor, steps):
    forge(copy, lambda record: record.update({figure: record[figure] * factor}))
    assert disagreements(copy) == steps


@pytest.mark.parametrize(
    ("file", "array", "steps"),
    [
        ("posterior", "0/basis", {"Hash of the posterior", "Posterior"}),
        ("posterior", "1/shift", {"Hash of the posterior", "KL", "Bound"}),
        ("prior", "1/params/Dense_0/kernel", {"Hash of the prior", "Prior's mean"}),
    ],
)
def test_a_changed_array_is_named(copy, disagreements, file, array, steps):
    path = copy / f"{file}.safetensors"
    arrays = load_file(path)
    save_file(arrays | {array: arrays[array] * np.float32(1.5)}, path)
    assert disagreements(copy) >= steps


@pytest.mark.parametrize("name", ["table/paper/T-600", "table/structured/T-600", "nothing"])
def test_another_kind_of_run_is_refused(name, capsys):
    with pytest.raises(SystemExit, match="2"):
        recheck.main([str(RESULTS / name)])
    assert "cannot be rechecked" in capsys.readouterr().err
