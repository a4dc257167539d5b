"""Nothing that scikit-learn fits around an estimator may see the bound's rows."""

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from sklearn.base import BaseEstimator, clone
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, QuantileTransformer, StandardScaler

import nonvacuous as nv
from nonvacuous.sklearn.estimators import CertifiedClassifier, CertifiedRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 4))
Y = X[:, 0] > 0
FRAME = pd.DataFrame(X, columns=list("abcd"))
FITTED = SelectKBest(k=2).fit(X, Y)
# A search fits each candidate before its refit is refused. On all the rows, that shares compiled code.
ONE_SPLIT = [(np.arange(200), np.arange(200))]
CONTAINERS = [pd.DataFrame, pl.from_pandas, pa.table, pd.DataFrame.to_numpy]


pytestmark = pytest.mark.usefixtures("untuned")


class Resampler(BaseEstimator):
    def fit_resample(self, x, y):
        return x, y


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (make_pipeline(SelectKBest(k=2), CertifiedClassifier()), "'selectkbest' was fitted.*preprocessor="),
        (make_pipeline(StandardScaler(), make_pipeline(CertifiedClassifier())), "'standardscaler'"),
        (make_pipeline(make_pipeline(StandardScaler()), CertifiedClassifier()), "'pipeline'"),
        (make_pipeline(StandardScaler(), OneVsRestClassifier(CertifiedClassifier())), "'standardscaler'"),
        (GridSearchCV(CertifiedClassifier(), {"random_state": [0]}, cv=ONE_SPLIT), "The search chose"),
        (StackingClassifier([("first", LogisticRegression())], CertifiedClassifier()), "stack"),
        (TransformedTargetRegressor(CertifiedRegressor(), transformer=StandardScaler()), "target was scaled"),
        (CertifiedClassifier(preprocessor=Resampler()), "must transform"),
        (CertifiedClassifier(preprocessor=FrozenEstimator(FITTED)), "fitted already"),
        (CertifiedClassifier(preprocessor=[StandardScaler(), FrozenEstimator(FITTED)]), "fitted already"),
        (
            CertifiedClassifier(preprocessor=[ColumnTransformer([("f", FrozenEstimator(FITTED), slice(4))])]),
            "fitted already",
        ),
        (CertifiedClassifier(preprocessor=FunctionTransformer(FITTED.transform)), "fitted already"),
        (CertifiedClassifier(preprocessor=FunctionTransformer(lambda x: x - x.mean(0))), "the other rows"),
    ],
)
def test_what_saw_the_bounds_rows_is_refused(model, message):
    with pytest.raises(nv.InputError, match=message):
        model.fit(X, Y)


@pytest.mark.parametrize("backend", ["threading", pytest.param("loky", marks=pytest.mark.slow)])
def test_a_worker_is_refused_as_its_caller_would_be(backend):
    # joblib clones the later voters in a thread of its own.
    voters = [(f"other{place}", LogisticRegression()) for place in range(9)]
    voting = VotingClassifier([*voters, ("certified", CertifiedClassifier())], n_jobs=2)
    each_class = OneVsRestClassifier(CertifiedClassifier(), n_jobs=2)
    with joblib.parallel_config(backend=backend):
        for model, message in [
            (make_pipeline(SelectKBest(k=2), voting), "'selectkbest' was fitted"),
            (make_pipeline(SelectKBest(k=2), each_class), "'selectkbest' was fitted"),
            (StackingClassifier(voters[:1], each_class), "stack"),
            (GridSearchCV(each_class, {}, cv=ONE_SPLIT, scoring=lambda *_: 0.0), "The search chose"),
        ]:
            with pytest.raises(nv.InputError, match=message):
                model.fit(X, Y)
        options = {"cv": GroupKFold(2), "return_estimator": True, "error_score": "raise", "n_jobs": 2}
        with pytest.raises(nv.InputError, match="params="):
            cross_validate(CertifiedClassifier(), X, Y, groups=np.arange(200) // 2, **options)


def test_workers_fit_where_nothing_leaks():
    pipeline = make_pipeline(StandardScaler(), CertifiedClassifier())
    grid = {"standardscaler": ["passthrough"]}
    options = {"cv": 2, "n_jobs": 2, "error_score": "raise"}
    with joblib.parallel_config(backend="threading"):
        assert cross_validate(CertifiedClassifier(), X, Y, **options)["test_score"].min() > 0.8
        assert GridSearchCV(pipeline, grid, refit=False, **options).fit(X, Y).best_score_ > 0.8
    assert clone(pipeline)[-1].fit(X, Y).certificate_.bound < 0.15


@pytest.mark.parametrize("convert", CONTAINERS)
def test_a_preprocessor_must_drop_row_numbers(convert):
    with pytest.raises(nv.InputError, match=r"reads column '(row|4)'"):
        CertifiedClassifier(preprocessor=StandardScaler()).fit(convert(FRAME.assign(row=np.arange(200))), Y)


@pytest.mark.parametrize(
    ("name", "cells", "step"),
    [
        ("patient_id", np.arange(200) ** 2, StandardScaler()),
        ("row", np.arange(200).astype(str), StandardScaler()),
        (
            "name",
            [f"P{row}" for row in range(200)],
            FunctionTransformer(lambda x: x.replace("P", "", regex=True)),
        ),
    ],
)
def test_a_preprocessor_reads_no_identifier(name, cells, step):
    with pytest.raises(nv.InputError, match=f"reads column '{name}'"):
        CertifiedClassifier(preprocessor=step).fit(FRAME.assign(**{name: cells}), Y)


@pytest.mark.parametrize("convert", CONTAINERS)
def test_the_raw_columns_that_a_preprocessor_reads_are_checked_and_get_their_gaps(convert):
    coded = FRAME.assign(a=50_000 + 8000 * FRAME.a, b=FRAME.b.mask(np.arange(200) % 7 == 0, -999))
    coded["row"] = np.arange(200)
    steps = ColumnTransformer(
        [("ranks", QuantileTransformer(n_quantiles=50), [0]), ("scale", StandardScaler(), [1, 2])]
    )
    model = CertifiedClassifier(preprocessor=steps, missing=[-999]).fit(convert(coded), Y)
    # The scaler has seen gaps in place of the code, in `fit` and in `predict`.
    assert abs(model.preprocessor_.named_transformers_["scale"].mean_[0]) < 0.5
    expected = model.predict_proba(convert(coded))
    np.testing.assert_array_equal(model.predict_proba(convert(coded.replace(-999, np.nan))), expected)
    # Far values matter only in the columns that are read.
    np.testing.assert_array_equal(model.predict_proba(convert(coded.assign(d=1e6, row=10**6))), expected)
    for factor in (100, 0.001):
        with pytest.raises(nv.InputError, match=r"'[a0]' is far outside"):
            model.predict(convert(coded[:1].assign(a=50_000 * factor)))
    with pytest.raises(nv.InputError, match="no column 'age'"):
        model.set_params(missing=["age=99"]).fit(convert(coded), Y)


@pytest.mark.parametrize("preprocessor", [None, StandardScaler()])
def test_a_saved_run_names_no_one_after_one_hot_encoding(preprocessor, tmp_path):
    frame = pd.get_dummies(FRAME.assign(who=[f"Person{row}" for row in range(200)]))
    CertifiedClassifier(preprocessor=preprocessor).fit(frame, Y).run_.save(tmp_path)
    assert b"Person" not in b"".join(path.read_bytes() for path in tmp_path.iterdir())


def test_a_type_that_pandas_lacks_is_named():
    frame = pl.from_pandas(FRAME).with_columns(pl.col("b").cast(pl.Int128))
    with pytest.raises(nv.InputError, match="'b' of type Int128"):
        CertifiedClassifier().fit(frame, Y)


def test_steps_that_learn_nothing_may_come_first():
    pipeline = make_pipeline("passthrough", FunctionTransformer(np.tanh), CertifiedClassifier()).fit(X, Y)
    assert pipeline[-1].certificate_.bound < 0.15


@pytest.mark.parametrize("groups", [None, np.arange(200) % 50])
def test_a_selector_sees_only_the_rows_that_the_bound_leaves_out(groups):
    x, y = RNG.normal(size=(200, 300)), RNG.random(200) < 0.5
    seen = []

    def score(x, y):
        seen.extend(x[:, 0])
        return np.abs((y - y.mean()) @ x)

    model = CertifiedClassifier(preprocessor=[SelectKBest(score, k=4)]).fit(x, y, groups=groups)
    unseen, made = ~np.isin(x[:, 0], seen), model.certificate_
    assert unseen.sum() == 100
    assert np.mean(model.predict(x[unseen]) != y[unseen]) == pytest.approx(made.empirical_error)
    assert made.bound >= 0.5
    assert not hasattr(model.preprocessor[0], "scores_")


def test_a_preprocessor_takes_texts():
    counts = np.random.default_rng(0).integers(1, 40, size=(200, 2))
    fillers = ["um " * first + "er " * second for first, second in counts]
    texts = [filler + ("good" if label else "bad") for filler, label in zip(fillers, Y, strict=True)]
    model = CertifiedClassifier(preprocessor=CountVectorizer()).fit(texts, Y)
    assert model.predict([fillers[0] + "good", fillers[0] + "bad"]).tolist() == [True, False]


def test_a_column_that_the_preprocessor_drops_still_shows_dependence():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(patient_id=RNG.permutation(200) // 4)
    model = CertifiedClassifier(preprocessor=ColumnTransformer([("scale", StandardScaler(), list("abcd"))]))
    with pytest.raises(nv.InputError, match="patient_id"):
        model.fit(frame, Y)


def test_a_saved_run_refuses_raw_rows_and_keeps_its_assumptions(command):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = CertifiedClassifier(preprocessor=StandardScaler().set_output(transform="pandas")).fit(frame, Y)
    model.run_.save("run")
    frame.to_csv("raw.csv", index=False)
    assert command("predict", "run", "raw.csv")[0] == 2
    assert nv.verify("run").assumptions == model.certificate_.assumptions


def test_groups_reach_it_through_cross_validate():
    groups = np.arange(200) // 2
    options = {"cv": GroupKFold(2), "return_estimator": True, "error_score": "raise"}
    with pytest.raises(nv.InputError, match="params="):
        cross_validate(CertifiedClassifier(), X, Y, groups=groups, **options)
    with sklearn.config_context(enable_metadata_routing=True):
        model = CertifiedClassifier().set_fit_request(groups=True)
        folds = cross_validate(model, X, Y, params={"groups": groups}, **options)
    assert [(each.certificate_.unit, each.certificate_.n) for each in folds["estimator"]] == [
        ("group", 25)
    ] * 2
