"""Overwriting replaces all that a run wrote, and nothing else."""

import dataclasses
import json

import jax
import pytest
from matplotlib.figure import Figure

import nonvacuous as nv
from experiments import shared
from nonvacuous import deterministic
from nonvacuous.plots import as_png, save_training_figure
from tests.support import RESULTS, SMALL, blobs, script

KEY = jax.random.key(0)
NOTES = {"seed": 0, "recipe": {"name": "mine"}}
NAMES = [
    *("certificate.json", "history.json", "prior.safetensors", "posterior.safetensors"),
    *("network.safetensors", "network.bin", "report.html", "training.png", "surrogate/certificate.json"),
]


@pytest.fixture(scope="module")
def runs(run, prior, data):
    holdout = deterministic.holdout(SMALL, prior, data, delta=0.01)
    return {
        "stochastic": run,
        "holdout": holdout,
        "draw": deterministic.single_draw(SMALL, prior, run.posterior, data, key=KEY, draws=1),
        "occam": deterministic.occam(SMALL, prior, run.posterior.mean, data, code="float16"),
        "disagreement": deterministic.disagreement(SMALL, prior.mean, holdout, blobs(99, seed=1)[0], key=KEY),
    }


def saved(run, folder):
    run.save(folder, overwrite=True)


def finished(run, folder):
    nv.resumable_run(folder, NOTES, lambda _: run, overwrite=True, kind=run.certificate.parts.kind)


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def put(folder, name, text="mine"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


@pytest.mark.parametrize("write", [saved, finished])
@pytest.mark.parametrize("name", NAMES)
def test_a_file_in_a_folder_without_a_run_is_never_touched(runs, write, name, tmp_path):
    for kind, run in runs.items():
        write(run, tmp_path / "alone" / kind)
        written = contents(tmp_path / "alone" / kind)
        put(tmp_path / kind, name)
        if name in written:
            with pytest.raises(nv.InputError, match="never replaced"):
                write(run, tmp_path / kind)
            left = contents(tmp_path / kind)
            assert left.pop(name) == b"mine"
            assert left.keys() <= {"unfinished-run/run.lock", "unfinished-run/settings.json"}
        else:
            write(run, tmp_path / kind)
            assert contents(tmp_path / kind) == written | {name: b"mine"}


@pytest.mark.parametrize("write", [saved, finished])
@pytest.mark.parametrize("old", ["stochastic", "holdout", "draw", "occam", "disagreement"])
def test_all_of_the_old_run_goes_with_its_report_and_plot(runs, write, old, command, tmp_path):
    for kind, run in runs.items():
        write(run, tmp_path / "alone" / kind)
        runs[old].save(folder := tmp_path / kind)
        assert command("report", folder)[0] == 0
        (folder / "training.png").write_bytes(as_png(Figure((1, 1))))
        put(folder, "notes.txt")
        write(run, folder)
        assert contents(folder) == contents(tmp_path / "alone" / kind) | {"notes.txt": b"mine"}
        assert (folder / "surrogate").exists() == (kind == "disagreement")


@pytest.mark.parametrize("write", [saved, finished])
def test_a_run_that_is_linked_as_the_surrogate_stays(runs, write, tmp_path):
    runs["disagreement"].save(folder := tmp_path / "run")
    (folder / "surrogate").rename(kept := tmp_path / "kept")
    (folder / "surrogate").symlink_to(kept)
    before = contents(kept)
    with pytest.raises(nv.InputError, match=r"surrogate.*never replaced"):
        write(runs["disagreement"], folder)
    write(runs["holdout"], folder)
    assert contents(kept) == before


def test_a_users_files_beside_a_run_stay_whatever_their_names(runs, tmp_path):
    runs["disagreement"].save(tmp_path)
    names = ["network.safetensors", "network.bin", "report.html", "surrogate/notes.txt"]
    for name in names:
        put(tmp_path, name)
    Figure((1, 1)).savefig(tmp_path / "training.png", dpi=110)
    before = contents(tmp_path)
    with pytest.raises(nv.InputError, match=r"network\.bin.*never replaced"):
        saved(runs["occam"], tmp_path)
    assert contents(tmp_path) == before
    saved(runs["stochastic"], tmp_path)
    with pytest.raises(nv.InputError, match=r"training\.png.*never replaced"):
        save_training_figure(runs["stochastic"], "Mine", tmp_path)
    assert contents(tmp_path).items() >= {(name, before[name]) for name in [*names, "training.png"]}


class AtTheMean(nv.kinds.Kind):
    """A user's own kind, whose network has no file of its own."""

    name = "at-the-mean"
    inequalities = {"trivial": nv.Inequality("trivial", lambda error, nats, n, delta: error + 1 + nats)}  # noqa: RUF012
    stored_as = "prior"

    def measure(self, on):
        return nv.kinds.Measurement(
            nv.kinds.Networks(on.prior, (on.prior.mean,)), on.measured(on.prior.mean), 0
        )

    def selection_cost(self, prior, grid_index, details):
        return 0

    def check_kl(self, stated, subject):
        return []


def test_a_users_network_beside_a_run_of_their_own_kind_stays(run, prior, data, tmp_path):
    nv.Run(*nv.certify_as(AtTheMean(), SMALL, prior, data)).save(tmp_path)
    put(tmp_path, "network.safetensors")
    saved(run, tmp_path)
    assert contents(tmp_path)["network.safetensors"] == b"mine"


def test_a_runs_own_plot_is_drawn_again_and_goes_with_it(run, folder):
    assert save_training_figure(run, "One", folder) == save_training_figure(run, "Another", folder)
    saved(run, folder)
    assert not (folder / "training.png").exists()


@pytest.mark.parametrize("record", [{"kind": "Certificate", "hashes": {}}, {"kind": "stochastic"}, []])
def test_another_programs_certificate_is_no_run(run, record, tmp_path):
    put(tmp_path, "certificate.json", json.dumps(record))
    with pytest.raises(nv.InputError, match="never replaced"):
        saved(run, tmp_path)


def test_a_run_with_a_damaged_record_can_be_replaced(run, folder):
    path = folder / "certificate.json"
    path.write_bytes(path.read_bytes()[:200])
    saved(dataclasses.replace(run, notes={"new": True}), folder)
    assert nv.load(folder).notes == {"new": True}


@pytest.mark.parametrize(("name", "option"), [("history.json", "--overwrite"), ("training.png", "--plot")])
def test_reproduce_refuses_before_it_trains(command, name, option, tmp_path):
    put(tmp_path / "out/T-600", name)
    status, _, message = command("reproduce", "--out", "out", option)
    assert (status, "never replaced" in message) == (2, True)
    assert contents(tmp_path / "out") == {f"T-600/{name}": b"mine"}


def test_a_checkpoint_replaces_no_other_file(prior, data, tmp_path):
    put(tmp_path, "sgd.safetensors")
    with pytest.raises(nv.DamagedRunError, match="use another folder"):
        nv.train(SMALL, prior, data, key=KEY, epochs=1, checkpoint=tmp_path)
    assert (tmp_path / "sgd.safetensors").read_text() == "mine"


@pytest.mark.parametrize(
    "name",
    [
        "table/table.md",
        "table/table.csv",
        "table/table.tex",
        "table/bounds-tight.png",
        "benchmark/figures.json",
    ],
)
def test_a_script_replaces_only_its_own_output(name, tmp_path):
    output = (RESULTS / name).read_bytes()
    shared.write(tmp_path, {"ours": output[:200] + b"other figures"})
    shared.write(tmp_path, {"ours": output})
    for mine in (b"# My table\n", b"column,source\n", b'{\n  "mine": 1\n}', as_png(Figure((1, 1))), b""):
        (tmp_path / "mine").write_bytes(mine)
        with pytest.raises(nv.InputError, match="never replaced"):
            shared.write(tmp_path, {"new": output, "mine": output})
        assert contents(tmp_path) == {"ours": output, "mine": mine}


@pytest.mark.slow
def test_the_tables_script_leaves_a_users_table(tmp_path):
    put(tmp_path, "table.csv")
    done = script("table", "--no-training", "--out", tmp_path)
    assert (done.returncode, "never replaced" in done.stderr) == (2, True)
    assert contents(tmp_path) == {"table.csv": b"mine"}
