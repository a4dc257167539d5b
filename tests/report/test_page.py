"""The page for a reviewer, for every kind of run: what it says, and how wide a browser makes it."""

import hashlib
import html
import html.parser
import json
import os
import re
import shlex
import shutil
import subprocess
from decimal import Decimal
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import nonvacuous as nv
from nonvacuous.cli.app import app
from nonvacuous.report import report_page
from tests.support import RESULTS, ROOT, SMALL, blobs, forge

FIXTURES = ROOT / "tests/fixtures/format-1"
STORED = {
    "stochastic": FIXTURES / "table",
    "holdout": FIXTURES / "learnt-holdout",
    "single draw": FIXTURES / "cnn-single-draw",
    "vote": FIXTURES / "implicit-vote",
    "occam": FIXTURES / "structured-occam",
    "vacuous margin": FIXTURES / "margin",
    "disagreement": RESULTS / "records/trained-t600",
    "groups": RESULTS / "real_risks/schools",
    "balanced": RESULTS / "real_risks/default",
    "summary": RESULTS / "real_risks/diamonds",
}
UNTRAINED = ("--prior", "init", "--steps", "0", "--trials", "1000")
LONG = "<img src=x>" + "a_name_without_spaces" * 5
VOID_WARNING = "Many rows repeat. If they are copies, they are not independent, and the bound is void."
# What each kind's page must say. The first phrase begins its headline.
EXPECTED = {
    "stochastic": ["Error rate: at most 44.01%", "noise is drawn afresh", "in place of DATA"],
    "holdout": ["Error rate: at most 8.07%", "cases that it was not trained on"],
    "single draw": ["Error rate: at most 38.01%", "random variants", "Density ratio How far"],
    "vote": ["Error rate: at most 52.53%", "Allowance for voting 26.27%"],
    "occam": ["Error rate: at most 50.42%", "compressed into a short file"],
    "vacuous margin": ["Error rate: nothing is proved", "true of any model", "right only narrowly"],
    "disagreement": ["Error rate: at most 3.31%", "reference model's bound", "Surrogate The reference"],
    "groups": ["Error rate: at most 27.72%", "Each group counts alike", "data=data, groups=groups"],
    "balanced": ["Balanced error rate: at most 21.29%", "A different model", "93% confidence, in place"],
    "summary": ["Average capped error in the target: at most 377.6", "lacks the model's files"],
    "cost": ["Average cost: at most", "The highest is 20."],
    "own risk": ["Average capped miss: at most", "between 0 and 0.002", "risk=risk"],
    "one class of 200 columns": [
        f"Error rate on class {LONG!r}: at most",
        "200 columns: 'x0', 'x1'",
        "x199",
        "would make no errors on it",
    ],
    "declared independent": [
        "Balanced error rate:",
        "That the cases are independent is the author's word",
        "It says nothing of any other.",
        "Column 'ward' alone gives the label",
        "the bound says nothing about that use.",
        "these count as one class: 'well'",
    ],
    "weight by farm": [
        "Average capped error in 'weight': at most",
        "a miss of over 50 kg counts as only 50 kg",
        "applies to each case, so the average without it may be higher",
        "share one 'farm'",
    ],
}


class Page(html.parser.HTMLParser):
    """A report's text, the tags and attributes that it uses, and the text of each tag or class."""

    def __init__(self, folder):
        super().__init__()
        self.source = report_page(folder)
        self.markup, self.open, self.texts = set(), [], {}
        self.feed(self.source)
        self.text = " ".join(self.texts["main"][0].split())

    def handle_starttag(self, tag, attributes):
        self.markup |= {tag, *dict(attributes)}
        self.handle_data(" " if tag == "dd" else "")
        if tag not in ("meta", "br"):
            self.open.append(self.texts.setdefault(dict(attributes).get("class", tag), []))
            self.open[-1].append("")

    def handle_endtag(self, tag):
        self.open.pop()

    def handle_data(self, text):
        for texts in {id(each): each for each in self.open}.values():
            texts[-1] += text


def certify_table(folder, name, frame, *options):
    """Certify a table in the manual's layout: runs/NAME beside NAME.csv."""
    frame.to_csv(folder / f"{name}.csv", index=False)
    arguments = [folder / f"{name}.csv", "--out", folder / "runs" / name, "--hidden", ""]
    app(["certify", *map(str, arguments), *options], standalone_mode=False)
    return folder / "runs" / name


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("project"), np.random.default_rng(0)
    made = dict(STORED)

    prior = nv.Prior.at_init(SMALL, jax.random.key(0), input_shape=(6,))
    risks = {
        "cost": nv.risks.cost([[0, 1], [20, 0]]),
        "own risk": nv.risks.custom(lambda outputs, y: abs(outputs[0] - y) / 1000, 0.002, name="miss"),
    }
    for name, risk in risks.items():
        made[name] = folder / name
        nv.deterministic.holdout(SMALL, prior, blobs(403), risk=risk).save(made[name])

    wide = pd.DataFrame(rng.normal(size=(200, 200)).round(2)).add_prefix("x")
    wide["label"] = np.where(wide.x0 + wide.x1 + wide.x2 > 0, LONG, "well")
    wide = wide.rename(columns={"x9": LONG})
    made["one class of 200 columns"] = certify_table(
        folder, "wide", wide, "--risk", f"class-error={LONG}", *UNTRAINED
    )

    copies = wide[["x0", "x1", "x2", "label"]].head(100)
    copies.insert(0, "ward", np.where(copies.label == "well", "home", "icu"))
    copies.loc[copies.label.eq("well").idxmax(), "label"] = "Well"
    options = ["--independent", "--risk", "balanced-error", *UNTRAINED]
    made["declared independent"] = certify_table(folder, "copies", pd.concat([copies, copies]), *options)

    # Format 2 issued a certificate on dependent rows, and warned that it was void.
    made["void"] = shutil.copytree(STORED["balanced"], folder / "void")
    forge(made["void"], lambda record: record.update(format=2, warnings=[VOID_WARNING]))

    farms = pd.DataFrame({"farm": np.arange(400) // 4, "feed": rng.normal(size=400).round(2)})
    farms["weight"] = [f"{each:.1f} kg" for each in 500 + 40 * farms.feed + 5 * rng.normal(size=400)]
    farms["<script>\u202e"] = rng.normal(size=400).round(2)
    farms["<b>note"] = [f"visit {row}" for row in range(len(farms))]
    options = ["--label", "weight", "--group", "farm", "--risk", "absolute=50", "--holdout"]
    made["weight by farm"] = certify_table(folder, "my farms", farms, *options)
    return made


def number(text):
    return Decimal(re.match(r"-?[\d,.]+", text)[0].replace(",", ""))


def check_sum(page, least_loss=0):
    measured, *allowances, total = map(number, page.texts["amount"])
    assert measured + sum(allowances) == total
    assert measured >= least_loss
    assert all(each >= 0 for each in allowances)
    assert page.texts["h1"][0].endswith((f"at most {page.texts['amount'][-1]}", "nothing is proved"))


@pytest.mark.parametrize("kind", EXPECTED)
def test_each_kind_of_run_is_put_into_plain_words(runs, kind):
    page, stated = Page(runs[kind]), nv.load_summary(runs[kind]).certificate
    assert page.texts["h1"][0].startswith(EXPECTED[kind][0])
    for words in (*EXPECTED[kind], *stated.assumptions, *(each.split(". ")[0] for each in stated.warnings)):
        assert words in page.text
    check_sum(page)
    assert set(re.findall(r"--[a-z]+", page.text)) <= {"--data"}
    assert not page.markup & {"script", "img", "src", "link", "iframe"}
    assert str(runs[kind].parent) not in page.source
    assert '<meta name="generator" content="nonvacuous">' in page.source

    plain = page.text.partition("What it assumes")[0]
    jargon = (
        r"\b(prior|posterior|delta|charged|complexity|monte carlo|slack|holdout bound|nats|KL|surrogate)\b"
    )
    assert not re.findall(jargon, plain.replace(runs[kind].name, ""), re.IGNORECASE)
    explained = page.text.partition("Words on this page")[2].lower()
    assert {word for word in ("prior", "delta", "charged") if word in explained} == {
        word for word in ("prior", "delta", "charged") if word in page.text.lower()
    }


def test_every_stored_run_has_a_page_whose_parts_add_up():
    for path in [*RESULTS.rglob("certificate.json"), *FIXTURES.rglob("certificate.json")]:
        page, stated = Page(path.parent), nv.load_summary(path.parent).certificate
        check_sum(page, stated.minimum)
        assert stated.guarantee in page.text
        scale = 100 if stated.maximum == 1 else 1
        assert float(number(page.texts["amount"][-1])) >= scale * min(stated.bound, stated.maximum) - 1e-9


def test_the_first_part_is_the_measured_error():
    record = json.loads((STORED["balanced"] / "certificate.json").read_bytes())
    assert Page(STORED["balanced"]).texts["amount"][0] == f"{record['errors'] / record['trials']:.2%}"


def test_a_void_run_shows_no_number(runs):
    page = Page(runs["void"])
    assert page.texts["h1"] == ["No guarantee: the rows are not independent"]
    assert VOID_WARNING in page.text
    assert not re.search(r"\d%|at most|Success", page.text)


def test_the_files_own_hash_and_its_columns_are_shown_as_text(runs):
    folder = runs["weight by farm"]
    page = Page(folder)
    digest = hashlib.sha256((folder.parents[1] / "my farms.csv").read_bytes()).hexdigest()
    assert f"sha256sum prints this for it: {digest}" in page.text
    assert page.texts["names"][0].split() == ["feed", r"<script>\u202e"]
    assert re.search(r"Left out, since [^:]*: column '<b>note'", page.text)
    assert not page.markup & {"script", "b"}


def test_only_the_files_own_hash_is_offered_as_such():
    assert "sha256sum" not in Page(STORED["stochastic"]).text


@pytest.mark.parametrize("name", ["report.html", "notes.txt"])
def test_a_report_replaces_no_file_unasked(command, tmp_path, name):
    folder = shutil.copytree(STORED["holdout"], tmp_path / "run")
    (folder / name).write_text("mine")
    arguments = ["report", folder] if name == "report.html" else ["report", folder, "--out", folder / name]
    assert command(*arguments)[0] == 2
    assert (folder / name).read_text() == "mine"
    assert command(*arguments, "--overwrite")[0] == 0
    assert (folder / name).read_text(encoding="utf-8") == report_page(folder)


@pytest.mark.parametrize("name", ["certificate.json", "surrogate/certificate.json"])
def test_a_report_never_replaces_its_run(command, tmp_path, name):
    folder = shutil.copytree(STORED["disagreement"], tmp_path / "run")
    assert command("report", folder, "--out", folder / name, "--overwrite")[0] == 2
    assert (folder / name).read_bytes() == (STORED["disagreement"] / name).read_bytes()


@pytest.mark.parametrize("start", [".", "runs", "runs/my farms", "/"])
def test_the_command_verifies_when_pasted_beside_the_data(runs, command, monkeypatch, tmp_path, start):
    folder = runs["weight by farm"]
    project = folder.parents[1]
    monkeypatch.chdir(project / start)
    assert command("report", os.path.relpath(folder), "--out", tmp_path / "page.html")[0] == 0
    page = Page(Path(os.path.relpath(folder)))
    assert page.source == (tmp_path / "page.html").read_text(encoding="utf-8")
    (shown,) = page.texts["pre"]
    assert shown == "nonvacuous verify 'runs/my farms' --data 'my farms.csv'"

    monkeypatch.chdir(project)
    status, printed, _ = command(*shlex.split(shown)[1:])
    assert status == 0
    for words in ("ok", "Verified, if"):
        assert f"“{words}”" in page.text
        assert re.search(rf"\b{words}\b", printed)


def test_the_page_quotes_what_an_incomplete_and_a_failed_verification_print(runs, command):
    folder = runs["weight by farm"]
    other = pd.read_csv(folder.parents[1] / "my farms.csv")
    other.assign(feed=other.feed + 1).to_csv("other.csv", index=False)
    incomplete = command("verify", folder)[1]
    failed = command("verify", folder, "--data", "other.csv")[1]
    expected = {"skipped": incomplete, "Verified only in part": incomplete, "Verification failed": failed}
    for words, printed in expected.items():
        assert f"“{words}”" in Page(folder).text
        assert words in printed


def test_the_python_code_verifies_when_pasted(runs, monkeypatch, capsys):
    monkeypatch.chdir(runs["cost"].parents[1])
    exec(Page(runs["cost"].relative_to(Path.cwd())).texts["pre"][0], {"data": blobs(403)})
    assert "\nVerified. " in capsys.readouterr().out


def test_a_run_whose_figures_do_not_give_its_bound_has_no_page(tmp_path):
    folder = shutil.copytree(STORED["holdout"], tmp_path / "run")
    forge(folder, lambda record: record.update(bound=0.05))
    with pytest.raises(nv.DamagedRunError, match="does not hold a true certificate"):
        report_page(folder)


# Each page lies in a frame of a small phone's width, since a report may run no script of its own.
MEASURE = """<script>onload = () => {
  const widths = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument;
    const cells = [...page.querySelectorAll("td, th, dd, h1, pre")];
    const spills = cells.filter(cell => cell.scrollWidth > cell.clientWidth + 1).length;
    return [frame.name, [page.documentElement.scrollWidth, cells.length > 0, spills]];
  });
  document.body.textContent = JSON.stringify(Object.fromEntries(widths));
}</script>"""


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("chromium") is None, reason="It needs chromium on PATH.")
def test_no_page_overflows_a_small_phone(runs, tmp_path):
    pages = {kind: report_page(folder) for kind, folder in runs.items()}
    pages["too wide"] = pages["vote"].replace("<main>", '<main style="width: 384px">')
    frames = [
        f'<iframe name="{kind}" width="320" srcdoc="{html.escape(page)}"></iframe>'
        for kind, page in pages.items()
    ]
    (tmp_path / "all.html").write_text(f"<meta charset=utf-8>{MEASURE}{''.join(frames)}", encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update hide-scrollbars dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    browser = [
        "chromium",
        *(f"--{each}" for each in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    dumped = subprocess.check_output([*browser, (tmp_path / "all.html").as_uri()], text=True, timeout=300)
    measured = json.loads(re.search("<body>(.*)</body>", dumped)[1])
    assert measured == {kind: [320, True, 0] for kind in runs} | {"too wide": [400, True, 0]}
