"""The manual's examples run, and its links lead somewhere."""

import re

import numpy as np
import pytest

import nonvacuous as nv
from tests.support import ROOT, hub_encoder

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RESULTS = sorted(ROOT.glob("results/**/*.md"))


def text(path):
    return path.read_text(encoding="utf-8")


def blocks(language, page):
    return re.findall(f"```{language}\n(.*?)```", text(page), re.DOTALL)


def printed_bounds(printed):
    return [float(percent) / 100 for percent in re.findall(r"at most ([\d.]+)%", printed)]


def anchors(page):
    """The anchors that GitHub and the built manual give a page's headings."""
    headings = re.findall(r"^#+ (.*)", text(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def shrink_the_language_model(folder, monkeypatch):
    """The page's own model takes minutes, so a tiny one stands in for it. It reads at most 24 tokens."""
    base = nv.pretrained.load(ROOT / "tests/fixtures/encoders/gpt2")
    documents = type(base).documents
    monkeypatch.setattr(nv.pretrained, "load", lambda name: base)
    monkeypatch.setattr(
        type(base), "documents", lambda *given, **options: documents(*given, **options | {"length": 24})
    )
    letters = np.random.default_rng(0).choice(list("abc d"), (400, 15))
    (folder / "texts.txt").write_text("\n".join(map("".join, letters)))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks("python", page)], ids=name_of)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    if page.name == "language-models.md":
        shrink_the_language_model(tmp_path, monkeypatch)
    for block in blocks("python", page):
        for encoder in re.findall(r'pretrained.load\("(.*?)"', block):
            hub_encoder(encoder)
        exec(block, names)
    for bound in printed_bounds(capsys.readouterr().out):
        assert bound < 0.3


@pytest.mark.slow
def test_the_four_commands_certify_the_breast_cancer_data_without_tuning(command, tmp_path):
    page = ROOT / "docs/your-data.md"
    exec(blocks("python", page)[0], {})
    for line in blocks("sh", page)[0].splitlines():
        status, *_ = command(*line.split()[1:])
        assert status == 0, line
    assert nv.load(tmp_path / "runs/cancer").certificate.bound <= 0.15
    assert len(text(tmp_path / "predictions.csv").splitlines()) == 570
    assert (tmp_path / "cancer.html").is_file()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", *RESULTS], ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(page)):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            assert anchor in anchors(path), f"{target}#{anchor}"


def test_the_citation_has_this_version():
    assert f"\nversion: {nv.__version__}\n" in text(ROOT / "CITATION.cff")
