"""Gives the docstrings' examples the names that those which do not stand alone start from."""

import pytest

SETUP = """
import jax
import numpy as np
import nonvacuous as nv

x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
data, model, key = (x, x[:, 0] > x[:, 1]), nv.MLP(hidden=(8,)), jax.random.key(0)
prior = nv.Prior.at_init(model, key, input_shape=(4,))
posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
certificate = nv.certify(model, prior, posterior, data, key=key)
nv.Run(certificate, posterior).save("my-run")
"""


@pytest.fixture(scope="session")
def running_example(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("examples"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(SETUP, names)
    return folder, names


@pytest.fixture(autouse=True)
def _in_the_running_example(request):
    if isinstance(request.node, pytest.DoctestItem):
        folder, names = request.getfixturevalue("running_example")
        request.getfixturevalue("monkeypatch").chdir(folder)
        globs = request.node.dtest.globs
        globs.update(names | globs)
