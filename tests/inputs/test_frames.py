"""A frame's columns are matched by name, in whichever library it was made."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import nonvacuous as nv
from nonvacuous import deterministic
from tests.support import SETTINGS, SMALL, blobs

KEY = jax.random.key(0)
X, Y = blobs(403)
FRESH = blobs(200, seed=1)[0]
# Frames have attributes of these names too.
NAMES = ["a", "columns", "column_names", "shape", "größe", "f"]
SHUFFLED = [NAMES[position] for position in (1, 2, 0, 5, 3, 4)]
LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}


def frame(x=X, names=NAMES, make=pd.DataFrame):
    return make({name: x[:, NAMES.index(name)] for name in names})


each_library = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)


@pytest.fixture(scope="module")
def named(prior):
    data = frame(), Y
    posterior, _ = nv.fit(SMALL, prior, data, key=KEY, **SETTINGS)
    return nv.Run(nv.certify(SMALL, prior, posterior, data, key=KEY, delta=0.02), posterior)


@each_library
def test_predictions_do_not_depend_on_the_order(named, make, tmp_path):
    named.save(tmp_path)
    right = nv.predict(SMALL, named.posterior, X, key=KEY)
    assert np.mean(right != Y) < named.certificate.bound < 0.3
    for posterior in (named.posterior, nv.load(tmp_path).posterior):
        np.testing.assert_array_equal(nv.predict(SMALL, posterior, frame(X, SHUFFLED, make), key=KEY), right)


@each_library
def test_neither_does_a_certificate_or_its_verification(named, make, tmp_path):
    data = frame(X, SHUFFLED, make), Y
    assert nv.certify(SMALL, named.prior, named.posterior, data, key=KEY, delta=0.02) == named.certificate
    named.save(tmp_path)
    assert nv.verify(tmp_path, data=data, key=KEY)


def test_nor_a_disagreement(named, tmp_path):
    make = pl.DataFrame
    weights = named.posterior.mean
    shuffled = frame(FRESH, SHUFFLED, make)
    run = deterministic.disagreement(SMALL, weights, named, shuffled, key=KEY, data=(frame(X, SHUFFLED), Y))
    assert run.certificate == deterministic.disagreement(SMALL, weights, named, FRESH, key=KEY).certificate
    run.save(tmp_path)
    assert nv.verify(tmp_path, data=(frame(X, SHUFFLED, make), Y), unlabelled=shuffled, key=KEY)
    with pytest.raises(nv.InputError, match="403 of the 403"):
        deterministic.disagreement(SMALL, weights, named, frame(X, SHUFFLED, make), key=KEY)


@pytest.mark.parametrize(
    ("kind", "make"), list(zip(["holdout", "occam", "draw"], LIBRARIES.values(), strict=True))
)
def test_an_ordinary_network_matches_them_too(run, kind, make, tmp_path):
    data = frame(make=make), Y
    if kind == "holdout":
        made = deterministic.holdout(SMALL, nv.Prior.declared(run.posterior.mean), data)
    elif kind == "occam":
        made = deterministic.occam(SMALL, run.prior, run.posterior.mean, data, code="float16")
    else:
        made = deterministic.single_draw(SMALL, run.prior, run.posterior, data, key=KEY, draws=1)
    made.save(tmp_path)
    for each in (made, nv.load(tmp_path)):
        predicted = deterministic.predict(SMALL, each, frame(X, SHUFFLED, make))
        assert np.sum(predicted != Y) == made.certificate.errors


def test_every_way_to_a_posterior_keeps_the_names(run, prior):
    data = frame(), Y
    objective = nv.objective(SMALL, prior, data)
    from_an_array = nv.Run(nv.certify(SMALL, prior, run.posterior, data, key=KEY), run.posterior)
    posteriors = [
        objective.posterior(*objective.init()),
        nv.prove(SMALL, data, key=KEY).posterior,
        from_an_array.posterior,
    ]
    for posterior in posteriors:
        predicted = nv.predict(SMALL, posterior, frame(X, SHUFFLED), key=KEY)
        np.testing.assert_array_equal(predicted, nv.predict(SMALL, posterior, X, key=KEY))


def test_a_frame_inside_a_pytree_is_matched_too(run):
    def model(params, x):
        return SMALL.apply(params, x["table"]) * x["weight"]

    weight = np.ones((403, 1))
    made = deterministic.holdout(
        model, nv.Prior.declared(run.posterior.mean), ({"table": frame(), "weight": weight}, Y)
    )
    predicted = deterministic.predict(model, made, {"table": frame(X, SHUFFLED), "weight": weight})
    assert np.sum(predicted != Y) == made.certificate.errors


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table: table.drop(columns="f"), "lacks 'f'"),
        (lambda table: table.rename(columns={"a": "A"}), "lacks 'a'"),
        (lambda table: table.assign(label=1.0), "also has 'label'"),
        (lambda table: table[[*NAMES, "a"]], "share a name"),
    ],
)
def test_other_columns_are_named_and_refused(named, change, cause):
    with pytest.raises(nv.InputError, match=cause):
        nv.predict(SMALL, named.posterior, change(frame()), key=KEY)
