import dataclasses
from xml.etree import ElementTree

import jax
import numpy as np

import nonvacuous as nv
from tests.support import ROOT


def test_a_notebook_keeps_the_warnings_in_view_and_the_assumptions_at_hand(run):
    warning = "Column <script>alert(1)</script> & more."
    certificate = dataclasses.replace(run.certificate, warnings=(warning,), assumptions=("<b>Bold</b>.",))
    shown = dataclasses.replace(run, certificate=certificate)._repr_html_()
    assert shown == certificate._repr_html_()
    page = ElementTree.fromstring(shown)
    paragraphs = ["".join(each.itertext()) for each in page.findall("p")]
    assert paragraphs == [certificate.guarantee, f"Warning: {warning}"]
    assert [each.text for each in page.findall("details/ul/li")] == ["<b>Bold</b>."]
    assert len(page.findall("table/tr")) == 5
    assert "color" not in shown


def test_a_void_run_shows_no_figures():
    run = nv.load(ROOT / "tests/fixtures/format-2/void-copies")
    shown = run._repr_html_()
    assert "no guarantee" in shown
    assert "Warning:" in shown
    assert "at most" not in shown


def test_priors_and_posteriors_take_one_line(run):
    assert repr(run.posterior) == "<Posterior from <Prior: 65 weights, isotropic, origin 'module'>>"
    jax.eval_shape(lambda posterior: len(repr(posterior)), run.posterior)
    prior = nv.Prior.declared({"backbone": [np.ones(5)] * 200, "head": np.ones(3)}, frozen="backbone")
    assert repr(prior) == "<Prior: 3 weights, 1,000 more frozen, isotropic, origin 'declared'>"
