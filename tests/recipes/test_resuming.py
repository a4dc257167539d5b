import dataclasses

import pytest

import nonvacuous as nv
from nonvacuous.recipes.pipeline import finish
from nonvacuous.runs.files import FILES, UNFINISHED


def notes(seed=0):
    return {"column": "T-600", "seed": seed, "recipe": {"name": "tight", "steps": 5}}


def failing(error):
    def job(place):
        (place / "sgd.safetensors").write_text("hours of work")
        raise error

    return job


@pytest.fixture
def place(tmp_path):
    return tmp_path / UNFINISHED


@pytest.fixture
def interrupted(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        finish(tmp_path, notes(), failing(KeyboardInterrupt), overwrite=False)
    return tmp_path


@pytest.mark.parametrize(("seed", "overwrite", "kept"), [(0, False, True), (0, True, True), (1, True, False)])
def test_checkpoints_are_kept_for_the_same_settings_and_go_at_the_end(
    interrupted, run, seed, overwrite, kept
):
    def job(place):
        assert (place / "sgd.safetensors").exists() == kept
        return run

    assert finish(interrupted, notes(seed), job, overwrite=overwrite) is run
    assert {path.name for path in interrupted.iterdir()} == set(FILES)


def test_other_settings_are_refused(interrupted, place):
    with pytest.raises(nv.InputError, match=r"seed differs \(0 then, 1 now\).*--overwrite"):
        finish(interrupted, notes(1), failing(AssertionError), overwrite=False)
    assert (place / "sgd.safetensors").exists()


@pytest.mark.parametrize("name", ["draws", "start_deviation"])
def test_an_unfinished_run_that_names_no_such_setting_does_not_pass_for_one_that_does(interrupted, name):
    newer = notes() | {"recipe": notes()["recipe"] | {name: 2}}
    with pytest.raises(nv.InputError, match=f"only one of the two sets {name}"):
        finish(interrupted, newer, failing(AssertionError), overwrite=False)


def test_a_run_that_names_no_draws_does_not_pass_for_a_single_draw(tmp_path, run):
    finish(tmp_path, notes(), lambda _: dataclasses.replace(run, notes=notes()), overwrite=False)
    drawn = notes() | {"recipe": notes()["recipe"] | {"draws": 10}}
    with pytest.raises(nv.InputError, match="only one of the two sets draws"):
        finish(tmp_path, drawn, failing(AssertionError), overwrite=False)


def test_a_finished_run_is_kept_and_another_is_refused(tmp_path, run, folder):
    out = tmp_path / "out"
    finish(out, notes(), lambda _: dataclasses.replace(run, notes=notes()), overwrite=False)
    assert finish(out, notes(), failing(AssertionError), overwrite=False).certificate == run.certificate
    for occupied, message in ((out, "seed differs"), (folder, "already holds")):
        with pytest.raises(nv.InputError, match=message):
            finish(occupied, notes(1), failing(AssertionError), overwrite=False)


def test_a_kill_while_the_run_was_saved_does_not_block_the_folder(tmp_path, run, monkeypatch):
    def save_one_file(self, folder, overwrite, backbone):
        (folder / "prior.safetensors").write_text("moved into place before the kill")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(nv.Run, "save", save_one_file)
        with pytest.raises(KeyboardInterrupt):
            finish(tmp_path, notes(), lambda _: run, overwrite=False)
    finish(tmp_path, notes(), lambda _: run, overwrite=False)
    assert nv.load(tmp_path).certificate == run.certificate


def test_a_users_own_files_are_never_lost(interrupted, place, run):
    (interrupted / "history.json").write_text("mine")
    (place / "notes.txt").write_text("mine")
    with pytest.raises(nv.InputError, match="already holds history"):
        finish(interrupted, notes(), lambda _: run, overwrite=False)
    (interrupted / "history.json").unlink()
    finish(interrupted, notes(), lambda _: run, overwrite=False)
    assert [path.name for path in place.iterdir()] == ["notes.txt"]


def test_divergence_leaves_nothing_in_the_way(tmp_path):
    with pytest.raises(nv.DivergenceError):
        finish(tmp_path, notes(), failing(nv.DivergenceError), overwrite=False)
    assert not list(tmp_path.iterdir())


def test_a_second_run_is_refused_even_if_it_may_overwrite(tmp_path):
    with pytest.raises(nv.InputError, match="Another run"):
        finish(tmp_path, notes(), lambda _: finish(tmp_path, notes(), None, overwrite=True), overwrite=False)
