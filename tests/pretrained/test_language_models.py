"""GPT-2 against Transformers, its documents, and the certificate of a fine-tuned one."""

import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare

import nonvacuous as nv
from nonvacuous import finetuning
from nonvacuous.inputs.examples import Examples
from nonvacuous.pretrained import TunedModel, gpt2, gradients, language_model
from nonvacuous.report import report_page
from nonvacuous.training import starts
from tests.support import ROOT, hub_encoder, true_bernstein_bound

TINY = ROOT / "tests/fixtures/encoders"
OUTPUTS = json.loads((TINY / "language_models.json").read_text())
KEY = jax.random.key(0)
END = 15
SHORT = {"key": KEY, "dimensions": 64, "steps": 150}


def texts(count, seed=0):
    rng = np.random.default_rng(seed)
    chances = [0.4, 0.25, 0.15, 0.1, 0.1]
    return ["".join(rng.choice(list("abc d"), size, p=chances)) for size in rng.integers(6, 20, count)]


@pytest.fixture(scope="module")
def base():
    return nv.pretrained.load(TINY / "gpt2")


@pytest.fixture(scope="module")
def documents(base):
    return base.documents(texts(600), length=16)


@pytest.fixture(scope="module")
def tuned(base, documents):
    return TunedModel(base, nv.finetune(base, documents, **SHORT))


def assert_computes_what_transformers_does(base, expected):
    x, y = base.documents(expected["texts"], length=20)
    by_length = base.log_probabilities((x, y))
    model, prior = base.adapted()
    for logits in (base(x), model(prior.mean, x)):
        whole = np.take_along_axis(log_softmax(np.float64(logits), axis=2), np.maximum(y, 0)[..., None], 2)
        for row, (tokens, scores) in enumerate(
            zip(expected["tokens"], expected["log_probabilities"], strict=True)
        ):
            assert y[row].tolist() == tokens + [-1] * (20 - len(tokens))
            np.testing.assert_allclose(whole[row, : len(tokens), 0], scores, atol=2e-4)
            np.testing.assert_allclose(by_length[row], scores + [0] * (20 - len(tokens)), atol=2e-4)


@pytest.mark.versions
def test_a_tiny_model_computes_what_transformers_does(base):
    assert_computes_what_transformers_does(base, OUTPUTS["gpt2"])


@pytest.mark.slow
def test_distilgpt2_computes_what_transformers_does():
    base = hub_encoder("distilbert/distilgpt2")
    assert_computes_what_transformers_does(base, OUTPUTS["distilbert/distilgpt2"])
    assert base.config.eos_token_id not in base.tokens(["a <|endoftext|> b"])[0]
    with pytest.raises(nv.InputError, match="valid Unicode"):
        base.documents(["a\ud800"])


@pytest.mark.parametrize("words_at_once", [1, 5, 8])
def test_the_vocabulary_may_be_scored_in_blocks_of_any_size(base, monkeypatch, words_at_once):
    monkeypatch.setattr(gpt2, "_WORDS_AT_ONCE", words_at_once)
    x, labels = np.random.default_rng(0).integers(16, size=(2, 8, 20))
    whole = np.take_along_axis(log_softmax(np.float64(base(x)), axis=2), labels[..., None], 2)[..., 0]
    np.testing.assert_allclose(gpt2.log_probabilities(base.config, base.params, x, labels), whole, atol=1e-5)


def test_no_text_is_dropped_and_only_a_whole_one_ends(base):
    x, y = base.documents(["ab", " ", "ab", "abcd", "abcdefg"], length=4)
    assert y.tolist() == [[1, 2, END, -1], [0, END, -1, -1], [1, 2, END, -1], [1, 2, 3, 4], [1, 2, 3, 4]]
    assert x[[0, 3]].tolist() == [[END, 1, 2, END], [END, 1, 2, 3]]
    assert base.documents(np.array(["ab"]), length=3, end=False)[1].tolist() == [[1, 2, -1]]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (["a", ""], {}, "Text 1 is empty"),
        (pd.DataFrame({"a": ["b"]}), {}, "one column"),
        ({"a": ["b"]}, {}, "one column"),
        (["a", None], {}, "Text 1 is None"),
        (["a", float("nan")], {}, "Text 1 is nan"),
        ("abc", {}, "a list of strings"),
        ([], {}, "a list of strings"),
        (["a"], {"length": 25}, "at most 24"),
    ],
)
def test_bad_texts_are_refused(base, given, options, message):
    with pytest.raises(nv.InputError, match=message):
        base.documents(given, **{"length": 8} | options)


@pytest.mark.parametrize(
    "change",
    [
        {"activation_function": "relu"},
        {"tie_word_embeddings": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"n_head": 3},
        {"n_layer": 3},
        {"n_inner": 9},
    ],
)
def test_a_checkpoint_that_would_be_run_wrongly_is_refused(change, tmp_path):
    folder = shutil.copytree(TINY / "gpt2", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(nv.InputError, match=r"that can be run|Cannot read the weights"):
        nv.pretrained.load(folder)


def test_an_adapted_model_reads_no_later_token_and_every_layer_is_adapted(tuned, documents):
    x = documents[0][:1]
    later = np.where(np.arange(16) > 5, 9, x)
    logits = [np.asarray(tuned.base.model(tuned.run.params, each)) for each in (x, later)]
    np.testing.assert_allclose(logits[0][:, :6], logits[1][:, :6], atol=1e-6)
    assert not np.allclose(logits[0][:, 6:], logits[1][:, 6:])
    weights = language_model.adapted_weights(tuned.run.params)
    for ours, theirs in zip(weights["layers"], tuned.base.params["layers"], strict=True):
        assert not jax.tree.all(jax.tree.map(np.array_equal, ours, theirs))


def test_a_gain_is_proved_and_holds_on_new_texts(tuned, base):
    stated = tuned.run.certificate
    fresh = texts(3000, seed=1)
    x, y = base.documents(fresh, length=16)
    of_base = -np.mean(base.log_probabilities((x, y)), axis=1, where=y >= 0)
    assert np.mean(tuned.score(fresh) - of_base) < stated.bound < -0.1
    assert 0 <= stated.bound - true_bernstein_bound(stated) < 2e-5
    assert (stated.n, stated.kind, stated.candidates) == (600, "single-draw", len(finetuning.SMOOTHINGS))
    assert stated.bernstein["limit"] == pytest.approx(-np.log(tuned.smoothing))
    assert "nats a token below gpt2's on a new document" in stated.guarantee
    assert any("The pretraining of gpt2" in each for each in stated.assumptions)


def test_the_bases_diagonalise_the_second_moment_of_gradients_by_finite_differences(base, documents, tuned):
    model, prior = base.adapted(26)
    posterior = starts.quiet_start(prior)
    x, y = (each[:40] for each in documents)
    bases = gradients.fisher_bases(model, posterior, Examples(x, y), 16, None, progress=lambda update: None)

    def losses(name, move):
        subspace = {**prior.mean["subspace"], name: {"coordinates": move[:, None]}}
        scores = base.log_probabilities((x, y), {"backbone": base.params, "subspace": subspace})
        return -np.mean(scores, axis=1, where=y >= 0, dtype=np.float64)

    for name, basis in zip(sorted(prior.mean["subspace"]), bases, strict=True):
        slopes = np.array([losses(name, step) - losses(name, -step) for step in 0.003 * basis.T])
        moment = slopes @ slopes.T
        np.testing.assert_allclose(moment, np.diag(sorted(np.diag(moment))[::-1]), atol=0.01 * moment[0, 0])
    assert all(block.basis is not None for block in tuned.run.posterior.blocks)


def test_training_resumes_in_the_bases_that_it_began_in(tuned, base, documents, tmp_path, monkeypatch):
    def interrupt(update):
        if update.stage == "PAC-Bayes training" and update.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nv.finetune(base, documents, out=tmp_path, progress=interrupt, **SHORT)
    # Another machine may give the eigenvectors other signs.
    eigenvectors = gradients._eigenvectors
    monkeypatch.setattr(gradients, "_eigenvectors", lambda rows: -eigenvectors(rows))
    assert nv.finetune(base, documents, out=tmp_path, **SHORT).certificate == tuned.run.certificate


def test_the_ordinary_calls_give_the_same_certificate(tuned, base, documents):
    run = tuned.run
    risk = nv.risks.excess(nv.risks.log_loss(tuned.smoothing), over=base)
    options = {"key": KEY, "draws": 1, "risk": risk, "inequality": "bernstein"}
    again = nv.deterministic.single_draw(base.model, run.prior, run.posterior, documents, **options)
    assert again.certificate.hashes == run.certificate.hashes
    assert again.certificate.assumptions == run.certificate.assumptions
    assert again.certificate.bound == pytest.approx(run.certificate.bound, abs=2e-5)
    stochastic = nv.certify(
        base.model,
        run.prior,
        run.posterior,
        documents,
        key=KEY,
        risk=risk,
        inequality="bernstein",
        trials=6000,
    )
    assert stochastic.empirical_error == pytest.approx(run.certificate.empirical_error, abs=0.1)


def test_the_mixture_is_what_is_predicted_scored_and_generated(tuned, base):
    x, y = base.documents(["ab"], length=16)
    alpha = tuned.smoothing
    mixture = (1 - alpha) * softmax(base.model(tuned.run.params, x), axis=2) + alpha * softmax(
        base(x), axis=2
    )
    np.testing.assert_allclose(nv.deterministic.predict(base.model, tuned.run, x), mixture, atol=1e-6)
    assert tuned.score(["ab"]) == pytest.approx(-np.log(mixture[0, range(3), y[0, :3]]).mean(), abs=1e-5)

    drawn = [tuned.generate("a", key=key, tokens=2) for key in jax.random.split(KEY, 500)]
    for prefix in ("a", "aa"):
        expected = np.float64(
            nv.deterministic.predict(base.model, tuned.run, base.documents([prefix], length=16)[0])
        )
        chances = expected[0, len(prefix), 1:4]
        following = [text[len(prefix) :][:1] for text in drawn if text.startswith(prefix)]
        counts = [following.count(letter) for letter in "abc"]
        observed = [*counts, len(following) - sum(counts)]
        assert chisquare(observed, len(following) * np.append(chances, 1 - chances.sum())).pvalue > 1e-4
    assert len(tuned.generate(key=KEY)) <= 16
    with pytest.raises(nv.InputError, match="give tokens="):
        tuned.generate("a" * 16, key=KEY)


def test_a_run_is_saved_without_its_base_and_verified_by_the_whole_model(tuned, base, documents, tmp_path):
    tuned.run.save(tmp_path, backbone=base.params)
    loaded = TunedModel(base, nv.load(tmp_path, backbone=base.params))
    assert loaded.generate("a", key=KEY) == tuned.generate("a", key=KEY)
    assert nv.verify(tmp_path, model=base.model, data=documents, risk=loaded.risk, backbone=base.params)
    assert "compared with gpt2" in report_page(tmp_path)
    other = nv.risks.excess(nv.risks.log_loss(0.3), over=base)
    with pytest.raises(nv.InputError, match=f"its smoothing is {tuned.smoothing}, not 0.3"):
        nv.verify(tmp_path, model=base.model, data=documents, risk=other, backbone=base.params)


@pytest.mark.parametrize(
    "stage",
    [
        "Scoring the base",
        "Warming up",
        "Measuring the basis",
        "PAC-Bayes training",
        "Scoring the tuned model",
    ],
)
def test_an_interrupted_run_resumes_to_the_same_certificate(
    stage, tuned, base, documents, tmp_path, monkeypatch
):
    def interrupt(update):
        if update.stage == stage and update.done > update.total / 2:
            raise KeyboardInterrupt

    batches = []
    scored = language_model._log_probabilities
    monkeypatch.setattr(
        language_model, "_log_probabilities", lambda *each: batches.append(1) or scored(*each)
    )
    base.log_probabilities(documents)
    one_pass = len(batches)
    with pytest.raises(KeyboardInterrupt):
        nv.finetune(base, documents, out=tmp_path, progress=interrupt, **SHORT)
    assert nv.finetune(base, documents, out=tmp_path, **SHORT).certificate == tuned.run.certificate
    assert len(batches) == 3 * one_pass
    assert not (tmp_path / "unfinished-run").exists()
    with pytest.raises(nv.InputError, match="another run"):
        nv.finetune(base, documents, out=tmp_path, **SHORT | {"dimensions": 128})


def test_documents_drawn_from_the_base_prove_no_gain(base):
    rng = np.random.default_rng(0)
    x = np.full((500, 12), END, np.int32)
    y = np.zeros_like(x)
    for place in range(12):
        y[:, place] = np.argmax(base(x)[:, place] + rng.gumbel(size=(500, 16)), axis=1)
        x[:, place + 1 :] = y[:, place, None]
    assert nv.finetune(base, (x, y), **SHORT).certificate.bound > 0


def test_copied_documents_are_refused_before_any_work_unless_they_are_grouped(base, documents):
    copies = tuple(np.tile(each[:200], (3, 1)) for each in documents)
    with pytest.raises(nv.InputError, match="do not seem to be independent"):
        nv.finetune(base, copies, progress=pytest.fail, **SHORT)
    assert nv.finetune(base, copies, groups=np.tile(np.arange(200), 3), **SHORT).certificate.n == 200
    with pytest.raises(nv.InputError, match=r"documents\(texts\)"):
        nv.finetune(base, texts(20), **SHORT)
    with pytest.raises(nv.InputError, match="not the token that follows"):
        nv.finetune(base, (documents[0], documents[0]), **SHORT)


def test_a_run_against_another_reference_is_no_mixture_with_the_base(tuned, base, documents):
    risk = nv.risks.excess(nv.risks.log_loss(), over=lambda x: base(x) / 2)
    with pytest.raises(nv.InputError, match="another reference"):
        TunedModel(base, nv.deterministic.holdout(base.model, tuned.run.prior, documents, risk=risk))
