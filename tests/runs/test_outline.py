"""Run folders that were kept without their arrays."""

import shutil

import pytest

import nonvacuous as nv
from tests.runs.support import restate
from tests.support import ROOT, forge

RUNS = sorted(path.parent for path in (ROOT / "tests/fixtures/format-1").glob("*/certificate.json"))
ARRAYS = ("*.safetensors", "*.bin")


def without_arrays(run, folder):
    return shutil.copytree(run, folder / "run", ignore=shutil.ignore_patterns(*ARRAYS))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_each_file_may_be_absent_and_is_still_checked_when_it_is_alone(run, tmp_path):
    folder = without_arrays(run, tmp_path)
    files = [path for pattern in ARRAYS for path in run.glob(pattern)]
    verification = nv.verify(folder)
    assert verification.status == "partial"
    assert {"Selection cost", "Trials", "Bound"} <= {each.name for each in verification.checks if each.passed}
    assert all(path.name in verification.checks[-1].detail for path in files)
    for path in files if len(files) > 1 else ():
        contents = path.read_bytes()
        (folder / path.name).write_bytes(contents)
        assert nv.verify(folder).status == "partial"
        (folder / path.name).write_bytes(contents[:-4] + bytes([contents[-4] ^ 1]) + contents[-3:])
        assert nv.verify(folder).status == "failed"
        (folder / path.name).unlink()


def test_absent_damaged_and_false_have_their_own_status_and_words(command, folder):
    def verdict():
        status, printed, _ = command("verify", folder)
        return status, printed.splitlines()[-1]

    honest = (folder / "certificate.json").read_bytes()
    restate(folder, lambda record: record.update(selection_cost=0.0))
    for path in folder.glob("*.safetensors"):
        path.unlink()
    false = (1, "The files are intact, but what the certificate states was found false. Verification failed.")
    assert verdict() == false
    (folder / "certificate.json").write_bytes(honest)
    assert verdict() == (3, "Verified only in part.")
    damaged = (1, "The folder is damaged, so its certificate could not be checked. Verification failed.")
    (folder / "prior.safetensors").touch()
    assert verdict() == damaged
    (folder / "prior.safetensors").unlink()
    (folder / "history.json").unlink()
    assert verdict() == damaged


@pytest.mark.parametrize("index", [0, 10**6, [1, 2], "1", None])
def test_a_grid_index_that_is_off_the_grid_fails(folder, index):
    (folder / "posterior.safetensors").unlink()
    forge(folder, lambda record: record["posterior"].update(grid_index=index))
    assert nv.verify(folder).status == "failed"
