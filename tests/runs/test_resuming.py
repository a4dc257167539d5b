import pytest

import nonvacuous as nv

FILES = {"certificate.json", "history.json", "prior.safetensors", "posterior.safetensors"}


def settings(seed=0):
    return {"column": "T-600", "seed": seed, "recipe": {"name": "tight", "steps": 5}}


def failing(error):
    def job(place):
        (place / "sgd.safetensors").write_text("hours of work")
        raise error

    return job


@pytest.fixture
def place(tmp_path):
    return tmp_path / "unfinished-run"


@pytest.fixture
def interrupted(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        nv.resumable_run(tmp_path, settings(), failing(KeyboardInterrupt))
    return tmp_path


@pytest.mark.parametrize(("seed", "overwrite", "kept"), [(0, False, True), (0, True, True), (1, True, False)])
def test_checkpoints_are_kept_for_the_same_settings_and_go_at_the_end(
    interrupted, run, seed, overwrite, kept
):
    def job(place):
        assert (place / "sgd.safetensors").exists() == kept
        return run

    assert (
        nv.resumable_run(interrupted, settings(seed), job, overwrite=overwrite).certificate is run.certificate
    )
    assert {path.name for path in interrupted.iterdir()} == FILES


def test_other_settings_are_refused(interrupted, place):
    with pytest.raises(nv.InputError, match=r"seed differs \(0 then, 1 now\).*--overwrite"):
        nv.resumable_run(interrupted, settings(1), failing(AssertionError))
    assert (place / "sgd.safetensors").exists()


@pytest.mark.parametrize("name", ["draws", "start_deviation"])
def test_an_unfinished_run_that_names_no_such_setting_does_not_pass_for_one_that_does(interrupted, name):
    newer = settings() | {"recipe": settings()["recipe"] | {name: 2}}
    with pytest.raises(nv.InputError, match=f"only one of the two sets recipe.{name}"):
        nv.resumable_run(interrupted, newer, failing(AssertionError))


def test_a_run_that_names_no_draws_does_not_pass_for_a_single_draw(tmp_path, run):
    nv.resumable_run(tmp_path, settings(), lambda _: run)
    drawn = settings() | {"recipe": settings()["recipe"] | {"draws": 10}}
    with pytest.raises(nv.InputError, match=r"only one of the two sets recipe\.draws"):
        nv.resumable_run(tmp_path, drawn, failing(AssertionError))


def test_a_finished_run_is_kept_and_another_is_refused(tmp_path, run, folder):
    out = tmp_path / "out"
    nv.resumable_run(out, settings(), lambda _: run)
    assert nv.resumable_run(out, settings(), failing(AssertionError)).certificate == run.certificate
    for occupied, message in ((out, "seed differs"), (folder, "already holds")):
        with pytest.raises(nv.InputError, match=message):
            nv.resumable_run(occupied, settings(1), failing(AssertionError))


def test_a_kill_while_the_run_was_saved_does_not_block_the_folder(tmp_path, run, monkeypatch):
    def save_one_file(self, folder, **options):
        (folder / "prior.safetensors").write_text("moved into place before the kill")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(nv.Run, "save", save_one_file)
        with pytest.raises(KeyboardInterrupt):
            nv.resumable_run(tmp_path, settings(), lambda _: run)
    nv.resumable_run(tmp_path, settings(), lambda _: run)
    assert nv.load(tmp_path).certificate == run.certificate


def test_a_users_own_files_are_never_lost(interrupted, place, run):
    (interrupted / "history.json").write_text("mine")
    (place / "notes.txt").write_text("mine")
    with pytest.raises(nv.InputError, match="already holds history"):
        nv.resumable_run(interrupted, settings(), lambda _: run)
    (interrupted / "history.json").unlink()
    nv.resumable_run(interrupted, settings(), lambda _: run)
    assert [path.name for path in place.iterdir()] == ["notes.txt"]


def test_divergence_leaves_nothing_in_the_way(tmp_path):
    with pytest.raises(nv.DivergenceError):
        nv.resumable_run(tmp_path, settings(), failing(nv.DivergenceError))
    assert not list(tmp_path.iterdir())


def test_a_second_run_is_refused_even_if_it_may_overwrite(tmp_path):
    with pytest.raises(nv.InputError, match="Another run"):
        nv.resumable_run(
            tmp_path, settings(), lambda _: nv.resumable_run(tmp_path, settings(), None, overwrite=True)
        )


def test_a_setting_that_is_left_out_makes_another_run(tmp_path, run):
    made = nv.resumable_run(tmp_path, {"seed": 0, "hidden": (8,)}, lambda _: run)
    assert made.notes == {"by": "tests", "seed": 0, "hidden": [8], "settings": ["seed", "hidden"]}
    assert nv.is_finished(tmp_path, {"seed": 0, "hidden": (8,)})
    with pytest.raises(nv.InputError, match="only one of the two sets hidden"):
        nv.is_finished(tmp_path, {"seed": 0})


@pytest.mark.parametrize("bad", [{"rate": float("nan")}, {"model": object()}, {"settings": 1}, ["seed"]])
def test_settings_that_cannot_be_stored_are_refused_before_training(tmp_path, bad):
    with pytest.raises(nv.InputError, match="settings must"):
        nv.resumable_run(tmp_path, bad, failing(AssertionError))
