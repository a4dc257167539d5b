import pickle

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.stats import beta
from sklearn.utils.estimator_checks import check_estimator

import nonvacuous as nv
from nonvacuous.proof.split import prior_rows
from nonvacuous.sklearn.base import DriftWarning
from nonvacuous.sklearn.estimators import CertifiedClassifier, CertifiedRegressor

RNG = np.random.default_rng(0)
X = pd.DataFrame({"size": RNG.normal(size=400), "town": RNG.choice(["a", "b", None], 400)})
Y = np.where(X["size"] + (X.town == "a") + RNG.normal(0, 0.5, 400) > 0, "Yes", "yes")
X.loc[::9, "size"] = np.nan


def test_the_certificate_is_about_predict(tmp_path):
    model = CertifiedClassifier(hidden=()).fit(X, Y)
    rows = np.setdiff1d(np.arange(400), prior_rows(jax.random.key(0), 400, 0.5))
    wrong, made = np.sum(model.predict(X)[rows] != Y[rows]), model.certificate_
    assert (made.n, made.errors) == (200, wrong)
    assert made.bound == pytest.approx(beta.ppf(0.965, wrong + 1, 200 - wrong), abs=2e-6)
    assert made.bound < 0.3
    assert "before they were given to this estimator" in made.assumptions[-1]
    np.testing.assert_array_equal(model.classes_[model.predict_proba(X).argmax(axis=1)], model.predict(X))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    with pytest.raises(nv.InputError, match=r"'size' is far outside .* allow_drift=True"):
        model.predict(X[1:2].assign(size=1000))
    with pytest.warns(DriftWarning, match="'size'"):
        model.set_params(allow_drift=True).predict(X.assign(size=X["size"] * 1000))
    model.run_.save(tmp_path / "run")
    assert nv.load(tmp_path / "run").encoding.classes == ("Yes", "yes")
    X.assign(label=Y).to_csv(tmp_path / "t.csv", index=False)
    assert nv.verify(tmp_path / "run", data=tmp_path / "t.csv")
    assert len(model.predict(pd.DataFrame({"size": [-1.234], "town": ["1,2"]}))) == 1


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
@pytest.mark.usefixtures("untuned")
def test_a_frame_of_any_library_keeps_its_types_and_its_columns_order(convert):
    frame = X.assign(town=pd.Categorical(np.arange(400) % 3), row=np.arange(400))
    model = CertifiedClassifier(hidden=()).fit(convert(frame), Y)
    assert model.certificate_.warnings == ("Left out, since it only numbers the rows: column 'row'.",)
    assert model.run_.encoding.columns[1].values == ("0", "1", "2")
    np.testing.assert_array_equal(model.predict(frame), model.predict(pa.table(frame)))
    with pytest.raises(ValueError, match="same order"):
        model.predict(pa.table(frame[["town", "size", "row"]]))


@pytest.mark.usefixtures("untuned")
def test_columns_that_are_named_by_numbers_keep_their_order():
    frame = X.set_axis([0, 1], axis=1)
    with pytest.raises(nv.InputError, match=r"columns \[1, 0\]"):
        CertifiedClassifier(hidden=()).fit(frame, Y).predict(frame[[1, 0]])


@pytest.mark.usefixtures("untuned")
def test_a_doubt_gives_the_way_out_for_a_frame():
    coded = X.fillna({"size": -999})
    with pytest.raises(nv.InputError, match=r"column 'size'.*missing=\['-999'\]"):
        CertifiedClassifier(hidden=()).fit(coded, Y)
    found = CertifiedClassifier(hidden=(), missing=[-999]).fit(coded, Y)
    assert found.certificate_.bound == CertifiedClassifier(hidden=()).fit(X, Y).certificate_.bound
    with pytest.raises(nv.InputError, match="lists or records in column 'size'"):
        CertifiedClassifier().fit(X.assign(size=list(np.eye(400))), Y)


@pytest.mark.usefixtures("untuned")
def test_a_cell_for_missing_is_not_sought_among_the_classes_numbers():
    found = CertifiedClassifier(hidden=(), missing=[0]).fit(X.fillna({"size": 0}), Y)
    assert found.certificate_.bound == CertifiedClassifier(hidden=()).fit(X, Y).certificate_.bound


def test_a_balanced_error_is_refused_if_the_priors_rows_lack_a_class():
    rare = np.setdiff1d(np.arange(400), prior_rows(jax.random.key(0), 400, 0.5))[:3]
    with pytest.raises(nv.InputError, match="lack a class of the balanced error"):
        CertifiedClassifier("balanced-error").fit(X, np.where(np.isin(np.arange(400), rare), "rare", Y))


@pytest.mark.slow
def test_a_regressor_takes_groups_and_its_cap_from_the_priors_rows():
    y, groups = 100 + 10 * X["size"].fillna(0), np.arange(400) // 2
    model = CertifiedRegressor(hidden=(), method="single-draw").fit(X, y, groups=groups)
    made, rows = model.certificate_, prior_rows(jax.random.key(0), 400, 0.5, groups)
    assert (made.kind, made.unit, made.n) == ("single-draw", "group", 100)
    assert made.maximum == round(3 * np.std(y[rows].to_numpy()))
    assert np.abs(model.predict(X) - y).drop(rows).mean() == pytest.approx(made.empirical_error, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"risk": "class-error"}, "label="),
        ({"label": "yes"}, "label="),
        ({"method": "vote"}, "Unknown method"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        CertifiedClassifier(**options).fit(X, Y)


# These checks fit on under 16 rows, but the prior and the bound each need 8.
TOO_FEW_ROWS = {
    "check_n_features_in_after_fitting",
    "check_classifier_data_not_an_array",
    "check_classifiers_one_label",
    "check_regressors_no_decision_function",
    "check_fit2d_1sample",
    "check_fit2d_1feature",
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("estimator", [CertifiedClassifier, CertifiedRegressor])
@pytest.mark.usefixtures("untuned")
def test_scikit_learns_checks_pass_unless_they_have_too_few_rows(estimator):
    results = check_estimator(estimator(), on_fail=None)
    assert sum(each["status"] == "passed" for each in results) > 40
    for failed in (each for each in results if each["status"] == "failed"):
        assert failed["check_name"] in TOO_FEW_ROWS, failed
        assert "Each needs at least 8" in str(failed["exception"].__cause__ or failed["exception"])
