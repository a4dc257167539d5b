import dataclasses
from fractions import Fraction
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import nonvacuous as nv
from tests.support import ROOT

FIXTURES = ROOT / "tests/fixtures"
FOLDERS = sorted(path.parent for path in FIXTURES.glob("format-[12]/*/certificate.json"))


def cells(markdown):
    """The table's text, as a reader sees it. Any markup in a cell would cut its text short."""
    table = ElementTree.fromstring(MarkdownIt().enable(["table", "strikethrough"]).render(markdown))
    return [[cell.text or "" for cell in row] for row in table.iter("tr")]


def test_a_run_and_its_folder_give_the_same_scalars(run, tmp_path):
    notes = {"optimiser": {"rate": np.float32(0.5), "betas": (0.9, np.float32(1))}, "bound": "mine"}
    run = dataclasses.replace(run, notes=notes)
    run.save(tmp_path)
    record = nv.flat_record(run)
    assert record["bound"] == run.certificate.bound
    assert record["prior.log_variance"] == run.posterior.prior_log_variance
    assert record["notes.optimiser.rate"] == 0.5
    assert record["notes.optimiser.betas"] == "[0.9, 1.0]"
    assert {type(value) for value in record.values()} <= {str, int, float, bool, type(None)}
    assert nv.flat_record(tmp_path) == {"folder": str(tmp_path), **record}
    without_prior = {key: value for key, value in record.items() if not key.startswith("prior.")}
    assert nv.flat_record(nv.load_summary(tmp_path)) == without_prior


def test_runs_of_every_kind_share_a_table():
    frame = pd.DataFrame(map(nv.flat_record, FOLDERS))
    assert frame["prior.taper.Dense_0.units"].notna().any()
    assert nv.markdown_table(frame) == nv.markdown_table(FOLDERS)
    assert nv.markdown_table(frame, ["surrogate.n"]) == nv.markdown_table(FOLDERS, ["surrogate.n"])
    assert len(cells(nv.markdown_table(frame, list(frame)))) == len(FOLDERS) + 1
    by_kind = frame.groupby("kind")[["bound"]].max()
    assert cells(nv.markdown_table(by_kind))[0] == ["kind", "bound"]


def test_runs_come_alone_or_by_name(run, folder):
    alone = nv.markdown_table([run])
    for each in (run, run.certificate, nv.load_summary(folder), nv.flat_record(run)):
        assert nv.markdown_table(each) == alone
    named = nv.markdown_table({"a": run, "b": folder}, {"run": "Name", "n": "Examples"})
    assert cells(named) == [["Name", "Examples"], ["a", "403"], ["b", "403"]]


@pytest.mark.parametrize("name", ["void-copies", "void-overlap"])
def test_a_void_certificate_has_no_bound(name):
    folder = FIXTURES / "format-2" / name
    bounds = {key: value for key, value in nv.flat_record(folder).items() if "bound" in key}
    assert set(bounds.values()) == {None}
    assert set(cells(nv.markdown_table(folder, list(bounds)))[1]) == {"void"}


@given(st.floats(-1e300, 1e300), st.integers(0, 15), st.sampled_from(["bound", "delta", "notes.my_bound"]))
def test_a_bound_is_never_rounded_down(value, digits, key):
    _, (shown,) = cells(nv.markdown_table([{key: value}], [key], digits=digits))
    excess = Fraction(shown) - Fraction(repr(value))
    assert 0 <= excess <= max(Fraction(1, 10**digits), abs(value) * 10 ** (1 - max(digits, 1)))


@pytest.mark.parametrize(
    ("key", "value", "digits", "markdown", "latex"),
    [
        ("bound", 0.16101, 3, "0.162", "0.162"),
        ("bound", 0.161, 3, "0.161", "0.161"),
        ("test_error", 0.16101, 3, "0.161", "0.161"),
        ("delta", 1.231e-9, 3, "1.24e-9", r"$1.24 \times 10^{-9}$"),
        ("bound", 1.231e30, 2, "1.3e30", r"$1.3 \times 10^{30}$"),
        ("kl", -2.19, 1, "-2.1", "$-2.1$"),
        ("kl", -0.04, 1, "0.0", "0.0"),
        ("bound", float("inf"), 3, "inf", r"$\infty$"),
    ],
)
def test_how_numbers_are_written(key, value, digits, markdown, latex):
    assert cells(nv.markdown_table([{key: value}], [key], digits={key: digits}))[1] == [markdown]
    assert f" {latex} \\\\" in nv.latex_table([{key: value}], [key], digits=digits)


@pytest.mark.parametrize("text", ["a|b", r"a\|b", "*a* _b_ `c` ~~d~~", "<b>&amp;", "[a](b)", "1e5", "007"])
def test_text_stays_text_in_markdown(text):
    assert cells(nv.markdown_table([{text: text}], [text])) == [[text], [text]]


def test_text_stays_text_in_latex():
    table = nv.latex_table([{"a_b": "[1] 5% & $x^2$ --\\hline\n"}], ["a_b"])
    assert r"a\_b" in table
    assert r"{[}1] 5\% \& \$x\textasciicircum{}2\$ -{}-\textbackslash{}hline\textbackslash{}n \\" in table
    assert table.endswith("\\bottomrule\n\\end{tabular}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": ["bond"]}, "No run has the key 'bond'. The nearest are: bound"),
        ({"columns": "bound"}, "columns must be a list"),
        ({"digits": -1}, "digits must be a whole number"),
        ({"runs": []}, "runs is empty"),
        ({"runs": [3]}, "run must be a Run"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(nv.InputError, match=message):
        nv.markdown_table(**{"runs": [{"bound": 0.5}]} | arguments)
