"""Nothing that scikit-learn fits around an estimator may see the bound's rows."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.ensemble import StackingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import nonvacuous as nv
from nonvacuous.recipes import tuning
from nonvacuous.sklearn import CertifiedClassifier, CertifiedRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 4))
Y = X[:, 0] > 0


@pytest.fixture(autouse=True)
def _without_trial_runs(monkeypatch):
    monkeypatch.setattr(tuning, "choose", lambda *_: tuning.Choices((), 1.0, -10.0, 1.0))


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
        (GridSearchCV(CertifiedClassifier(), {"random_state": [0, 1]}, cv=2), "The search chose"),
        (StackingClassifier([("first", LogisticRegression())], CertifiedClassifier()), "stack"),
        (TransformedTargetRegressor(CertifiedRegressor(), transformer=StandardScaler()), "target was scaled"),
        (CertifiedClassifier(preprocessor=Resampler()), "must transform"),
        (CertifiedClassifier(preprocessor=FunctionTransformer(lambda x: x - x.mean(0))), "the other rows"),
    ],
)
def test_what_saw_the_bounds_rows_is_refused(model, message):
    with pytest.raises(nv.InputError, match=message):
        model.fit(X, Y)


def test_steps_that_learn_nothing_may_come_first():
    pipeline = make_pipeline("passthrough", FunctionTransformer(np.tanh), CertifiedClassifier()).fit(X, Y)
    assert pipeline[-1].certificate_.bound < 0.15


@pytest.mark.parametrize("groups", [None, np.arange(200) % 50])
def test_a_selector_sees_only_the_rows_that_the_bound_leaves_out(groups):
    x, y = RNG.normal(size=(200, 3000)), RNG.random(200) < 0.5
    seen = []

    def score(x, y):
        seen.extend(x[:, 0])
        return np.abs((y - y.mean()) @ x)

    model = CertifiedClassifier(preprocessor=[SelectKBest(score, k=50)]).fit(x, y, groups=groups)
    unseen, made = ~np.isin(x[:, 0], seen), model.certificate_
    assert unseen.sum() == 100
    assert np.mean(model.predict(x[unseen]) != y[unseen]) == pytest.approx(made.empirical_error)
    assert made.bound >= 0.5
    assert not hasattr(model.preprocessor[0], "scores_")


def test_a_preprocessor_takes_texts():
    words = [f"w{number}" for number in range(60)]
    texts = [" ".join(["good" if label else "bad", *RNG.choice(words, 6)]) for label in Y]
    model = CertifiedClassifier(preprocessor=CountVectorizer()).fit(texts, Y)
    assert model.predict(["good w1 w2 w3", "bad w1 w2 w3"]).tolist() == [True, False]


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
    groups, options = (
        np.arange(200) // 2,
        {"cv": GroupKFold(2), "return_estimator": True, "error_score": "raise"},
    )
    with pytest.raises(nv.InputError, match="params="):
        cross_validate(CertifiedClassifier(), X, Y, groups=groups, **options)
    with sklearn.config_context(enable_metadata_routing=True):
        model = CertifiedClassifier().set_fit_request(groups=True)
        folds = cross_validate(model, X, Y, params={"groups": groups}, **options)
    assert [(each.certificate_.unit, each.certificate_.n) for each in folds["estimator"]] == [
        ("group", 25)
    ] * 2
