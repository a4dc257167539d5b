"""The smoothed log-loss of classes and of sequences, against SciPy."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

import nonvacuous as nv
from nonvacuous import risks
from nonvacuous.report import report_page
from tests.support import SMALL, Built

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
BIGRAM = Built(lambda x: nn.Embed(5, 5)(x))


def itself(params, x):
    return x


def chain(rows, seed=0):
    """Sequences of 1 to 12 of five tokens, in which a token is usually followed by the next."""
    rng = np.random.default_rng(seed)
    steps = np.where(rng.uniform(size=(rows, 13)) < 0.7, 1, rng.integers(5, size=(rows, 13)))
    steps[:, 0] = rng.integers(5, size=rows)
    tokens = (steps.cumsum(axis=1) % 5).astype(np.int32)
    is_read = np.arange(12) < rng.integers(1, 13, size=(rows, 1))
    return tokens[:, :-1], np.where(is_read, tokens[:, 1:], -1)


def of_labels(probabilities, y):
    return np.take_along_axis(probabilities, np.maximum(y, 0)[..., None], axis=-1)[..., 0]


@pytest.mark.parametrize("outputs", [1, 2, 7])
@pytest.mark.parametrize("scale", [1, 300])
def test_a_classifiers_loss_is_never_below_the_exact_one(outputs, scale):
    logits = np.float32(scale * RNG.normal(size=(300, outputs)))
    classes = max(2, outputs)
    y = RNG.integers(classes, size=300)
    full = np.c_[np.zeros(300), logits] if outputs == 1 else np.float64(logits)
    exact = -np.log(0.8 * of_labels(softmax(full, axis=1), y) + 0.2 / classes).mean()
    assert 0 <= nv.error_rate(itself, np.ones(1), (logits, y), risk=risks.log_loss(0.2)) - exact < 1e-5


def test_each_sequence_weighs_alike_and_padding_is_not_read():
    _, y = chain(50)
    y[0, :3] = [-1, -1, 4]
    logits = np.float32(RNG.normal(size=(50, 12, 10)))
    ours = of_labels(softmax(np.float64(logits[..., :5]), axis=2), y)
    theirs = of_labels(softmax(np.float64(logits[..., 5:]), axis=2), y)

    def measured(risk):
        return nv.error_rate(lambda params, x: x[..., :5], np.ones(1), (logits, y), risk=risk)

    alone = np.mean(-np.log(0.9 * ours + 0.02), axis=1, where=y >= 0).mean()
    assert 0 <= measured(risks.log_loss()) - alone < 1e-5
    excess = np.mean(np.log(theirs / (0.9 * ours + 0.1 * theirs)), axis=1, where=y >= 0).mean()
    assert 0 <= measured(risks.excess(risks.log_loss(), over=lambda x: x[..., 5:])) - excess < 1e-5


def test_the_largest_losses_are_the_stated_ones():
    logits = np.float32([[0, -1e4, 0, 3, 0, 0]])

    def measured(risk, change):
        return nv.error_rate(lambda params, x: change(x[:, :3]), np.ones(1), (logits, [1]), risk=risk)

    gain = risks.excess(risks.log_loss(0.25), over=lambda x: x[:, 3:])
    for change in (lambda x: x, lambda x: x * np.nan):
        assert measured(risks.log_loss(0.25), change) == pytest.approx(np.log(12))
        assert measured(gain, change) == pytest.approx(np.log(4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y[:, :5], r"need \(20, 12\)"),
        (lambda y: np.where(y < 0, -100, y), "is -100, but must be a token from 0 to 4, or -1 for padding"),
        (lambda y: y + 1, "is 5, but must be a token"),
        (lambda y: y / 2, "but must be a token"),
        (lambda y: np.where(np.arange(20)[:, None] == 7, -1, y), "Row 7 is all padding"),
    ],
)
def test_bad_tokens_are_refused(change, message):
    x, y = chain(20)
    with pytest.raises(nv.InputError, match=message):
        nv.error_rate(BIGRAM, BIGRAM.init(KEY, x), (x, change(y)), risk=risks.log_loss())


def test_another_risk_refuses_sequences_and_an_own_loss_gets_their_shape():
    x, y = chain(20)
    params = BIGRAM.init(KEY, x)
    with pytest.raises(nv.InputError, match=r"For sequences, use risks\.log_loss"):
        nv.error_rate(BIGRAM, params, (x, y))
    first_is_wrong = risks.custom(lambda outputs, y: outputs[0].argmax() != y[0], 1)
    expected = np.mean(BIGRAM.apply(params, x)[:, 0].argmax(axis=1) != y[:, 0])
    assert nv.error_rate(BIGRAM, params, (x, y), risk=first_is_wrong) == pytest.approx(expected)


def test_a_classifiers_certificate_is_compared_with_the_base_rates(prior, data, tmp_path):
    risk = risks.log_loss()
    posterior, _ = nv.fit(SMALL, prior, data, key=KEY, risk=risk, inequality="bernstein", steps=400)
    stated = nv.certify(SMALL, prior, posterior, data, key=KEY, risk=risk, inequality="bernstein")
    assert stated.guessing_error == pytest.approx(entropy(np.bincount(data[1])))
    assert stated.bound < stated.guessing_error
    assert stated.maximum == pytest.approx(np.log(20))
    probabilities = nv.predict(SMALL, posterior, np.tile(data[0], (50, 1)), key=KEY, risk=risk)
    measured = -np.log(of_labels(probabilities, np.tile(data[1], 50))).mean()
    assert measured == pytest.approx(stated.empirical_error, abs=0.02)
    nv.Run(stated, posterior).save(tmp_path)
    assert nv.verify(tmp_path, data=data)
    assert nv.verify(tmp_path, data=data, risk=risk)
    assert "Average log-loss" in report_page(tmp_path)


def test_prove_certifies_a_model_of_sequences_against_the_unigram(tmp_path):
    x, y = chain(2000)
    run = nv.prove(BIGRAM, (x, y), key=KEY, risk=risks.log_loss(), test=chain(3000, seed=1), out=tmp_path)
    stated = run.certificate
    weights = (y >= 0) / (y >= 0).sum(axis=1, keepdims=True)
    assert stated.guessing_error == pytest.approx(entropy(np.bincount(y[y >= 0], weights[y >= 0])))
    assert stated.n == 2000
    assert run.notes["test_error"] < stated.bound < 1.2 < stated.guessing_error
    assert "nats a token on a new document" in stated.guarantee
    assert nv.verify(tmp_path, model=BIGRAM, data=(x, y))
    assert nv.predict(BIGRAM, run.posterior, x[:3], key=KEY, risk=risks.log_loss()).shape == (3, 12, 5)


def test_an_own_loss_keeps_a_name_that_is_now_a_built_in_one(run, data, tmp_path):
    for name in ("log-loss", "excess"):
        risk = risks.custom(lambda outputs, y: jax.nn.softplus(-(2 * y - 1) * outputs[0]), 3, name=name)
        nv.deterministic.holdout(SMALL, run.prior, data, risk=risk).save(tmp_path / name)
        assert nv.verify(tmp_path / name, data=data, risk=risk)
