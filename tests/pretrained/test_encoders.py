import hashlib
import json
import shutil
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import nonvacuous as nv
from nonvacuous.pretrained import cache
from tests.support import ROOT, hub_encoder

TINY = ROOT / "tests/fixtures/encoders"
OUTPUTS = json.loads((TINY / "outputs.json").read_text())
KEY = jax.random.key(0)
TOKENS = np.int32(OUTPUTS["bert"]["tokens"])


@pytest.fixture(scope="module")
def bert():
    return nv.pretrained.load(TINY / "bert")


@pytest.fixture(scope="module")
def dinov2():
    return nv.pretrained.load(str(TINY / "dinov2"))


def images(rows, size):
    return np.random.default_rng(0).uniform(size=(rows, size, size, 3))


def assert_computes_what_transformers_does(encoder, expected):
    if size := expected.get("size"):
        features = encoder.features(images(2, size), size=size)
    else:
        features = encoder.features(expected["tokens"])
    np.testing.assert_allclose(features[:, :8], expected["features"], atol=1e-5)


@pytest.mark.parametrize("name", ["bert", "dinov2"])
@pytest.mark.versions
def test_a_tiny_encoder_computes_what_transformers_does(request, name):
    assert_computes_what_transformers_does(encoder := request.getfixturevalue(name), OUTPUTS[name])
    digest = hashlib.sha256((TINY / name / "model.safetensors").read_bytes()).hexdigest()
    assert encoder.pretraining == nv.pretrained.Pretraining(name, digest)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "intfloat/e5-small-v2"])
@pytest.mark.slow
def test_a_public_encoder_computes_what_transformers_does(name):
    assert_computes_what_transformers_does(encoder := hub_encoder(name), expected := OUTPUTS[name])
    if "texts" in expected:
        assert encoder.tokens(expected["texts"], length=16).tolist() == expected["tokens"]


def test_adapters_add_their_product_to_the_checkpoints_matrices(bert, tmp_path):
    model, prior = bert.adapted(KEY, outputs=3, rank=2, layers=1)
    params, stored = dict(prior.mean["params"]), safetensors.numpy.load_file(TINY / "bert/model.safetensors")
    params["head"] = {"kernel": np.eye(8, 3, dtype=np.float32), "bias": np.zeros(3, np.float32)}
    apply = jax.jit(model.apply)
    before = apply({"params": params}, TOKENS)
    for name in ("query", "value"):
        down, up = params[f"{name}_1"]["down"], np.random.default_rng(0).normal(0, 30, (2, 8)).astype("f")
        params[f"{name}_1"] = {"down": down, "up": {"kernel": up}}
        stored[f"bert.encoder.layer.1.attention.self.{name}.weight"] += (
            0.01 * np.asarray(down["kernel"] @ up).T
        )
    shutil.copy(TINY / "bert/config.json", tmp_path)
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")
    after = apply({"params": params}, TOKENS)
    for logits, encoder in ((before, bert), (after, nv.pretrained.load(tmp_path))):
        features = encoder.features(TOKENS)[:, :3]
        np.testing.assert_allclose(logits / logits[:, :1], features / features[:, :1], rtol=1e-3)
    assert not np.allclose(before, after, rtol=1e-2)


def test_a_run_with_adapters_names_its_checkpoint_and_is_stored_without_it(bert, tmp_path):
    x = np.random.default_rng(0).integers(1, 30, (300, 6))
    data = (x, x[:, 0] > 15)
    model, prior = bert.adapted(KEY)
    posterior, _ = nv.fit(model, prior, data, key=KEY, steps=10)
    certificate = nv.certify(model, prior, posterior, data, key=KEY, trials=3000)
    assert f"bert (SHA-256 {bert.pretraining.sha256}) did not see these examples" in str(certificate)
    assert all("backbone" not in layer for layer in certificate.kl_by_layer)
    nv.Run(certificate, posterior).save(tmp_path, backbone=bert.params)
    assert not any("backbone" in name for name in safetensors.numpy.load_file(tmp_path / "prior.safetensors"))
    verdict = nv.verify(tmp_path, model=model, data=data, backbone=bert.params)
    assert verdict
    assert bert.pretraining.assumption in verdict.assumptions


def test_features_resume_and_are_reused_only_for_the_same_computation(dinov2, tmp_path, monkeypatch):
    def stop(update):
        raise KeyboardInterrupt

    def written():
        return {file.name: file.stat().st_ino for file in tmp_path.iterdir()}

    monkeypatch.setattr(cache, "_CHUNK_ROWS", 10)
    whole = dinov2.features(x := images(25, 8), size=8)
    with pytest.raises(KeyboardInterrupt):
        dinov2.features(x, size=8, cache=tmp_path, progress=stop)
    assert len(first := written()) == 1
    np.testing.assert_array_equal(dinov2.features(x, size=8, cache=tmp_path), whole)
    assert first.items() < written().items()

    one, two, three = sorted(tmp_path.iterdir())
    shutil.copy(one, two)
    one.write_bytes(one.read_bytes()[:-1] + b"!")
    three.write_bytes(b"")
    np.testing.assert_array_equal(dinov2.features(x, size=8, cache=tmp_path), whole)

    other = type(dinov2)(**vars(dinov2) | {"params": jax.tree.map(lambda leaf: 0.9 * leaf, dinov2.params)})
    for encoder, pixels, size in ((other, x, 8), (dinov2, x, 12), (dinov2, x[::-1], 8)):
        fresh = encoder.features(pixels, size=size)
        assert not np.allclose(fresh, whole, atol=1e-3)
        np.testing.assert_array_equal(encoder.features(pixels, size=size, cache=tmp_path), fresh)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bert, dinov2: dinov2.features(255 * images(1, 8), size=8), "Divide bytes by 255"),
        (lambda bert, dinov2: dinov2.features(np.nan * images(1, 8), size=8), "from 0 to 1"),
        (lambda bert, dinov2: dinov2.features(images(1, 8)[..., 0], size=8), r"\(rows, height, width, 3\)"),
        (lambda bert, dinov2: dinov2.features(images(1, 8), size=10), "multiple of"),
        (lambda bert, dinov2: dinov2.adapted(KEY), "encodes images"),
        (lambda bert, dinov2: bert.features(["some text"]), "encoder.tokens"),
        (lambda bert, dinov2: bert.features([[1, 30]]), "not bert's tokens"),
        (lambda bert, dinov2: bert.tokens("one text", length=8), "list of strings"),
        (lambda bert, dinov2: bert.tokens(["text"], length=8), "tokenizer.json"),
        (lambda bert, dinov2: bert.adapted(KEY, layers=3), "at most 2"),
        (lambda bert, dinov2: nv.Prior.declared([1.0], pretrained="bert"), "`pretraining`"),
    ],
)
def test_bad_input_is_named(bert, dinov2, call, message):
    with pytest.raises(nv.InputError, match=message):
        call(bert, dinov2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "roberta"}, "model_type"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"num_hidden_layers": 3}, "lacks the weights"),
        ({"intermediate_size": 13}, "not the shapes"),
    ],
)
def test_a_checkpoint_that_would_be_computed_wrongly_is_refused(tmp_path, change, message):
    shutil.copy(TINY / "bert/model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((TINY / "bert/config.json").read_text()) | change)
    )
    with pytest.raises(nv.InputError, match=message):
        nv.pretrained.load(tmp_path)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(nv.InputError, match=r"nonvacuous\[pretrained\]"):
        nv.pretrained.load("facebook/dinov2-small")
