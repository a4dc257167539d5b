import json
import os
import socket
import subprocess
import sys

import jax
import pytest

import nonvacuous as nv
from tests.support import SMALL

pytestmark = pytest.mark.versions


def launch(folder, root):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # A proxy has no business on loopback.
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    commands = (
        [sys.executable, "-m", "tests.on_many_devices", *map(str, (index, port, folder))]
        for index in range(2)
    )
    running = [
        subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.PIPE) for command in commands
    ]
    try:
        return [json.loads(each.communicate(timeout=600)[0].splitlines()[-1]) for each in running]
    finally:
        for each in running:
            each.kill()


@pytest.mark.slow
def test_four_devices_on_two_hosts_agree_with_one(run, tmp_path, pytestconfig):
    """Neither the 403 examples nor the batch of 50 divides by four."""
    seen, on_the_other_host = launch(tmp_path, pytestconfig.rootpath)
    certificate = seen["certificate"]
    assert on_the_other_host == seen
    assert certificate["environment"]["device"] == "4 x cpu"
    assert (certificate["n"], certificate["trials"]) == (run.certificate.n, run.certificate.trials)

    # Training draws the same noise on any devices, so only rounding differs.
    assert seen["resumed_at"] == run.history[0]["step"]
    for ours, alone in zip(seen["history"][:3], run.history, strict=False):
        assert ours == pytest.approx(alone, rel=1e-3)
    assert certificate["kl"] == pytest.approx(run.certificate.kl, rel=0.05)
    assert certificate["bound"] == pytest.approx(run.certificate.bound, abs=0.005)

    assert any(count % 2 for count in seen["counts"])
    assert 55 < sum(seen["counts"]) < 105
    assert seen["refusal"] == "Every host must pass the same arguments, but the data differs."


@pytest.mark.parametrize("devices", [[], 2, ["cpu"], jax.devices() * 2])
def test_bad_devices_are_named(prior, data, devices):
    with pytest.raises(nv.InputError, match="devices must"):
        nv.fit(SMALL, prior, data, key=jax.random.key(0), devices=devices)
