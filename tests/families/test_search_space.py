import itertools
import math
import runpy

import jax
import numpy as np
import pytest

import nonvacuous as nv
from tests.support import ROOT, SMALL, forge

KEY = jax.random.key(0)
CHOICES = {"width": range(8, 11), "shape": [(), (1, 2)], "rule": ["a", None, 0.5]}
SPACE = nv.SearchSpace("trials", CHOICES)


def test_members_are_numbered_as_the_product_lists_them():
    for index, values in enumerate(itertools.product(*CHOICES.values())):
        member = SPACE.member(**(settings := dict(zip(CHOICES, values, strict=True))))
        assert (member.index, member.settings) == (index, settings)
    assert (SPACE.size, SPACE.candidates, nv.SearchSpace("", CHOICES, least=99).candidates) == (18, 18, 99)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SPACE.member(width=7, shape=(), rule="a"), "width=7 was not declared"),
        (lambda: SPACE.member(width=8), "exactly these settings"),
        (lambda: nv.Member(SPACE, 18), "at most 17"),
        (lambda: nv.SearchSpace("", {"a": []}), "at least 1"),
        (lambda: nv.SearchSpace("", {"a": [1, 1.0]}), "not all different"),
        (lambda: nv.SearchSpace("", {"a": [math.nan]}), "finite numbers"),
        (lambda: nv.SearchSpace("", {"a": "abc"}), "needs a list"),
        (lambda: nv.SearchSpace("", {"a": range(10**12)}), "at most 10,000"),
        (lambda: nv.Prior.declared([1.0], candidates=SPACE), "space.member"),
    ],
)
def test_what_was_not_declared_is_refused(call, message):
    with pytest.raises(nv.InputError, match=message):
        call()


@pytest.fixture(scope="module")
def chosen(data):
    member = SPACE.member(width=np.int64(9), shape=[1, 2], rule=None)
    checkpoint = nv.pretrained.Pretraining("some/model", "ab" * 32)
    start = nv.Prior.at_init(SMALL, KEY, input_shape=(6,), candidates=member, pretrained=checkpoint)
    return nv.deterministic.holdout(
        SMALL, nv.Prior.learn(SMALL, data, key=KEY, start=start, steps=0, decay=1), data
    )


def test_the_certificate_stores_the_member_and_is_charged_for_its_space(chosen, data, tmp_path):
    stated = chosen.certificate
    assert (stated.candidates, stated.selection_cost) == (18, pytest.approx(math.log(18)))
    assert stated.member == {
        "of": "trials",
        "index": 10,
        "settings": {"width": 9, "shape": [1, 2], "rule": None},
    }
    assert "The pretraining of some/model" in str(stated)
    chosen.save(tmp_path)
    again = nv.load(tmp_path)
    assert (again.certificate, again.prior.member) == (stated, chosen.prior.member)
    assert "'trials' lists 18" in str(verdict := nv.verify(tmp_path, data=data))
    assert verdict


@pytest.mark.parametrize(
    "edit",
    [
        lambda record: record["prior"]["member"]["choices"][0][1].append(11),
        lambda record: record["prior"]["member"].update(index=3),
        lambda record: record["prior"].pop("member"),
        lambda record: record["member"]["settings"].update(width=12),
        lambda record: record["prior"]["member"].update(choices=7),
    ],
)
def test_a_charge_that_is_not_the_spaces_fails(chosen, data, tmp_path, edit):
    chosen.save(tmp_path)
    forge(tmp_path, edit)
    assert nv.verify(tmp_path, data=data).status == "failed"


def test_the_charge_for_mnist_covers_both_its_spaces():
    spaces = runpy.run_path(ROOT / "experiments/records/spaces.py")
    banks, cnns = spaces["GREY_BANKS"], spaces["SMALL_CNNS"]
    assert 2**9 * (banks.size + cnns.size) <= banks.candidates == cnns.candidates == 2**64
    assert 2**66 < spaces["COLOUR_BANKS"].candidates <= 2**67
