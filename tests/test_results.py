"""The committed results."""

import json
import math
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

import nonvacuous as nv
from nonvacuous.recipes import run_settings
from nonvacuous.recipes.columns import COLUMNS
from nonvacuous.runs.record import certificate_of
from tests.support import RESULTS, ROOT, true_bernstein_bound, true_bound, true_kl_inverse

TABLE = RESULTS / "table"
RUNS = sorted(path.parent.relative_to(RESULTS).as_posix() for path in RESULTS.rglob("certificate.json"))
# The recipe "paper" comes within 0.02 of every published bound but this one.
GAPS = {"T-1200x2": 0.022}
# The bounds that the paper's own error and KL give, where it printed others.
RECOMPUTED = {"T-1200": 0.174, "T-600x3": 0.206, "R-600": 0.989}
TEX = next(filter(shutil.which, ("pdflatex", "xelatex", "lualatex")), None)
COLUMN_RUNS = [name for name in RUNS if name.startswith("table/") and not re.search("ablation|longer", name)]


def record_of(name):
    return json.loads((RESULTS / name / "certificate.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_each_bound_follows_from_its_figures(name):
    record = record_of(name)
    stated = certificate_of(record)
    assert stated.implied_bound() == record["bound"]
    assert record["delta"] == (0.01 if name.endswith("/surrogate") else 0.035)
    if re.fullmatch(r"real_risks/\w+", name):
        assert record["notes"]["fresh"] < stated.bound < stated.guessing_error
    if (stated.kind, stated.risk["name"]) == ("stochastic", "error") and (
        stated.beta or stated.inequality == "kl"
    ):
        assert true_bound(SimpleNamespace(**record)) <= record["bound"]
    if stated.bernstein:
        assert true_bernstein_bound(SimpleNamespace(**record)) <= record["bound"]
    if name in COLUMN_RUNS:
        assert (record["n"], record["notes"]["changed"]) == (55_000, [])
    # Nothing can be learnt about coin tosses.
    assert record["bound"] >= 0.5 or not re.search("R-600|random/", name)
    assert record["notes"].get("snn_test_error", -math.inf) < record["bound"]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: column.name)
def test_the_published_bounds_follow_from_their_own_rows_but_for_three(column):
    published = column.published
    n = 55_000
    # The paper does not give its j. Any near 500 changes the bound by less than 1e-4.
    c = (published.kl + math.log(math.pi**2 * 500**2 * n / (6 * 0.025))) / (n - 1)
    bound = float(true_kl_inverse(published.snn_train_error, c))
    if column.name in RECOMPUTED:
        assert bound == pytest.approx(RECOMPUTED[column.name], abs=0.0005)
    else:
        assert bound == pytest.approx(published.bound, abs=0.002)
    if column.random_labels:
        assert math.sqrt(c / 2) == pytest.approx(published.bound, abs=0.001)


@pytest.mark.slow
def test_the_committed_arrays_give_the_committed_certificate():
    run = nv.load(TABLE / "tight/T-600")
    assert run.posterior.kl() == pytest.approx(run.certificate.kl, rel=1e-12)
    again = nv.certify(nv.MLP(), run.prior, run.posterior, nv.binary_mnist()[0], key=run.prior.key, trials=1)
    assert again.hashes == run.certificate.hashes
    assert again.empirical_error == pytest.approx(run.certificate.empirical_error, abs=0.003)


@pytest.mark.parametrize("name", ["binary-mnist", "mnist", "fashion", "cifar10"])
def test_the_records_arrays_give_their_kl(name):
    run = nv.load(RESULTS / "records" / name)
    assert run.posterior.kl() == pytest.approx(run.certificate.kl, rel=1e-12)


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_the_record_for_mnist_has_its_error():
    run, data = nv.load(RESULTS / "records/mnist"), nv.dataset("mnist")[0]
    again = nv.certify(
        nv.FilterBank(10, upright=True), run.prior, run.posterior, data, key=run.prior.key, trials=1
    )
    assert again.hashes == run.certificate.hashes
    assert again.empirical_error == pytest.approx(run.certificate.empirical_error, abs=0.0015)


@pytest.mark.parametrize("name", RUNS)
def test_no_committed_run_fails_for_want_of_its_arrays(name, tmp_path):
    shutil.copytree(RESULTS / name, tmp_path / "run", ignore=shutil.ignore_patterns("*.safetensors", "*.bin"))
    assert nv.verify(tmp_path / "run").status == "partial"


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: column.name)
def test_the_paper_recipe_reproduces_the_published_column(column):
    record = record_of(f"table/paper/{column.name}")
    assert nv.is_finished(TABLE / "paper" / column.name, run_settings(column.name, "paper"))
    if column.random_labels:
        assert certificate_of(record).empirical_error_bound < 0.2
        assert record["kl"] > 100_000
    else:
        assert record["bound"] == pytest.approx(column.published.bound, abs=GAPS.get(column.name, 0.02))


@pytest.mark.parametrize("recipe", ["paper", "tight", "structured"])
def test_the_readme_has_the_committed_figures(recipe):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    bound, kl = re.search(
        rf"^\| `{recipe}` \|.*?\| \**([\d.]+)\** \| ([\d,]+) \|", readme, re.MULTILINE
    ).groups()
    record = record_of(f"table/{recipe}/T-600")
    assert 0 <= float(bound) - record["bound"] < 1e-4
    assert 0 <= int(kl.replace(",", "")) - record["kl"] < 1


def test_the_recursive_bound_follows_from_its_steps_and_is_below_the_published_one():
    first, *later = steps = json.loads((RESULTS / "recursive/steps.json").read_text())
    assert len(steps) >= 4
    assert sum(step["delta"] for step in steps) <= 0.035 + 1e-15
    errors = round(first["empirical_error"] * first["trials"])
    bound = true_bound(SimpleNamespace(**first, errors=errors))
    for number, step in enumerate(later):
        assert step["n"] == 60_000 - 60_000 // 2 ** (len(later) - number)
        spent = step["delta_monte_carlo"]
        nats = step["kl"] + step["selection_cost"] + math.log(6 * step["n"] ** 0.5 / (step["delta"] - spent))
        of_trials = math.log(3 * step["candidates"] / spent) / step["trials"]
        shares = [
            true_kl_inverse(true_kl_inverse(mean, of_trials), nats / step["n"]) for mean in step["means"]
        ]
        bound = (bound - 1 + sum(shares)) / 2
        assert step["test_error"] < bound <= step["error_bound"] < bound + 2e-5
    assert later[-1]["error_bound"] < 0.158


@pytest.mark.skipif(not TEX, reason="No TeX engine is installed.")
def test_the_latex_table_compiles_and_fits_its_page(tmp_path):
    shutil.copy(TABLE / "table.tex", tmp_path)
    (tmp_path / "page.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{table}\end{document}"
    )
    command = [TEX, "-halt-on-error", "-interaction=nonstopmode", "page.tex"]
    # The second pass settles the labels.
    for _ in range(2):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout
    assert not re.search("Overfull|Missing character|Warning", (tmp_path / "page.log").read_text("latin-1"))
    assert (tmp_path / "page.pdf").stat().st_size > 10_000
