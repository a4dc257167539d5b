"""An encoder follows what its checkpoint declares, and a run takes only features like those it certified."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import nonvacuous as nv
from nonvacuous.pretrained import Crop, Preparation
from nonvacuous.pretrained.transformers import Bert
from tests.support import ROOT, hub_encoder

TINY = ROOT / "tests/fixtures/encoders"
PIXELS = json.loads((TINY / "pixels.json").read_text())
KEY = jax.random.key(0)
WORDS = ["<s>", "<pad>", "</s>", "<unk>", "warm", "cold", "soup", "query"]
FIRST_TOKEN = {"1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}}
CROPPING = {"size": {"shortest_edge": 10}, "crop_size": {"height": 8, "width": 8}}


def checkpoint(folder, architecture, files=None):
    shutil.copytree(TINY / architecture, folder, dirs_exist_ok=True)
    for name, contents in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))
    return folder


def text_encoder(folder, files=None, pads=True):
    """Its config.json pads with 0, which is its tokenizer's first token."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(WORDS, range(8), strict=True)), "<unk>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(WORDS[:4])
    if pads:
        tokenizer.enable_padding(pad_id=1, pad_token="<pad>")
    tokenizer.save(str(checkpoint(folder, "bert", files) / "tokenizer.json"))
    return nv.pretrained.load(folder)


@pytest.fixture(scope="module")
def last_states():
    """The last layer's outputs for "warm soup", without padding and before any pooling."""
    encoder = nv.pretrained.load(TINY / "bert")
    module = Bert(encoder.config, Preparation(padding=29))
    apply = jax.jit(functools.partial(module.apply, capture_intermediates=True))
    _, kept = apply({"params": encoder.params}, np.array([[0, 4, 6, 2]]))
    return np.asarray(kept["intermediates"]["layer_1"]["__call__"][0][0])


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("pad_token", [None, "<pad>", {"content": "<pad>"}])
def test_the_tokenizers_padding_is_used_and_changes_no_feature(tmp_path, last_states, pad_token):
    encoder = text_encoder(tmp_path, {"tokenizer_config.json": {"pad_token": pad_token}}, pads=not pad_token)
    tokens = encoder.tokens(["warm soup"], length=6)
    assert tokens.tolist() == [[0, 4, 6, 2, 1, 1]]
    expected = unit(last_states.mean(axis=0))
    np.testing.assert_allclose(encoder.features(tokens)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("declared", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode": "cls"}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.max(axis=0)),
        ({"pooling_mode_mean_tokens": True}, lambda states: states.mean(axis=0)),
    ],
)
def test_features_pool_as_declared(tmp_path, last_states, declared, pool):
    modules = [{"path": "pool", "type": "sentence_transformers.models.Pooling"}]
    encoder = text_encoder(tmp_path, {"modules.json": modules, "pool/config.json": declared})
    features = encoder.features(encoder.tokens(["warm soup"], length=6))
    np.testing.assert_allclose(features[0], unit(pool(last_states)), atol=1e-5)


def test_adapters_pool_as_declared(tmp_path, last_states):
    encoder = text_encoder(tmp_path, FIRST_TOKEN)
    model, prior = encoder.adapted(KEY)
    head = jax.tree.map(np.asarray, prior.mean["params"]["head"])
    logits = jax.jit(model.apply)(prior.mean, encoder.tokens(["warm soup"], length=6))
    np.testing.assert_allclose(logits[0], last_states[0] @ head["kernel"] + head["bias"], atol=1e-5)


def test_the_default_prompt_and_lower_case_are_applied(tmp_path):
    prompts = {"prompts": {"search": "query ", "passage": "cold "}, "default_prompt_name": "search"}
    files = {
        "config_sentence_transformers.json": prompts,
        "sentence_bert_config.json": {"do_lower_case": True},
    }
    assert text_encoder(tmp_path, files).tokens(["Soup"], length=5).tolist() == [[0, 7, 6, 2, 1]]


@pytest.mark.parametrize("case", PIXELS, ids=lambda case: str(case["declared"]))
def test_images_are_prepared_as_transformers_prepares_them(tmp_path, case):
    folder = checkpoint(tmp_path, "dinov2", {"preprocessor_config.json": case["declared"]})
    image = np.random.default_rng(0).integers(256, size=(1, *case["shape"], 3)) / 255
    # Pixels from 0 to 1 that this wide preparation turns into the recorded ones.
    plain = nv.pretrained.load(folder, preparation=Preparation(mean=(0.5,) * 3, std=(0.1,) * 3))
    expected = plain.features(0.5 + 0.1 * np.array([case["pixels"]]), size=len(case["pixels"]))
    np.testing.assert_allclose(nv.pretrained.load(folder).features(image), expected, atol=1e-4)


def test_a_size_resizes_the_whole_image(tmp_path):
    encoder = nv.pretrained.load(checkpoint(tmp_path, "dinov2", {"preprocessor_config.json": CROPPING}))
    images = np.random.default_rng(0).uniform(size=(2, 9, 13, 3))
    expected = nv.pretrained.load(TINY / "dinov2").features(images, size=8)
    np.testing.assert_array_equal(encoder.features(images, size=8, cache=tmp_path / "kept"), expected)
    assert not np.allclose(encoder.features(images, cache=tmp_path / "kept"), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "files", "message"),
    [
        ("bert", {"modules.json": [{"path": "2", "type": "sentence_transformers.models.Dense"}]}, "Dense"),
        ("bert", {"1_Pooling/config.json": {"pooling_mode_lasttoken": True}}, "lasttoken"),
        ("bert", {"1_Pooling/config.json": {"pooling_mode": ["cls", "mean"]}}, "pooling"),
        ("bert", {"modules.json": {}}, "modules.json"),
        (
            "bert",
            {
                "1_Pooling/config.json": {"include_prompt": False},
                "config_sentence_transformers.json": {"prompts": {"a": "a"}, "default_prompt_name": "a"},
            },
            "leaves out the prefix",
        ),
        ("dinov2", {"preprocessor_config.json": CROPPING | {"do_center_crop": False}}, "not square"),
        ("dinov2", {"preprocessor_config.json": {"do_resize": False}}, "does not resize"),
    ],
)
def test_what_cannot_be_followed_is_refused_until_the_user_says_how(tmp_path, architecture, files, message):
    with pytest.raises(nv.InputError, match=f"{message}.*preparation="):
        nv.pretrained.load(checkpoint(tmp_path, architecture, files))
    assert nv.pretrained.load(tmp_path, preparation=Preparation()).pretraining.preparation == Preparation()


def test_a_checkpoint_in_bfloat16_loads_exactly(tmp_path):
    stored = safetensors.numpy.load_file(TINY / "bert/model.safetensors")
    found = []
    for dtype in (jnp.bfloat16, np.float32):
        rounded = {name: each.astype(jnp.bfloat16).astype(dtype) for name, each in stored.items()}
        safetensors.numpy.save_file(rounded, checkpoint(tmp_path, "bert") / "model.safetensors")
        found.append(nv.pretrained.load(tmp_path).params)
    jax.tree.map(np.testing.assert_array_equal, *found)


@pytest.mark.slow
def test_public_checkpoints_are_read_as_published():
    assert hub_encoder("facebook/dinov2-small").pretraining.preparation == Preparation(crop=Crop(256, 224))
    assert hub_encoder("intfloat/e5-small-v2").pretraining.preparation == Preparation()


IMAGES = np.random.default_rng(1).uniform(size=(200, 9, 13, 3))
HEAD = nv.MLP(hidden=())


@pytest.fixture(scope="module")
def cropping(tmp_path_factory):
    files = {"preprocessor_config.json": CROPPING}
    return nv.pretrained.load(checkpoint(tmp_path_factory.mktemp("cropping"), "dinov2", files))


@pytest.fixture(scope="module")
def encoded(cropping):
    x = cropping.features(IMAGES)
    return x, np.asarray(x[:, 0] > np.median(x[:, 0]))


@pytest.fixture(scope="module")
def stored(encoded, tmp_path_factory):
    """A run on the features. Its prior is learnt, so that it stores their split too."""
    start = nv.Prior.at_init(HEAD, KEY, input_shape=(8,), pretrained=encoded[0].pretraining)
    prior = nv.Prior.learn(HEAD, encoded, key=KEY, start=start, steps=20, decay=1, independent=True)
    posterior, _ = nv.fit(HEAD, prior, encoded, key=KEY, steps=20)
    certificate = nv.certify(HEAD, prior, posterior, encoded, key=KEY, trials=2000, independent=True)
    folder = tmp_path_factory.mktemp("run")
    nv.Run(certificate, posterior).save(folder)
    return folder


def rounded_otherwise(x):
    return np.float32(x + np.random.default_rng(0).normal(0, 3e-7, x.shape))


def test_verify_tells_rounding_from_other_examples(stored, encoded):
    x, y = encoded
    assert nv.verify(stored, data=encoded, key=KEY)
    verdict = nv.verify(stored, data=(rounded_otherwise(x), y), key=KEY)
    assert [check.name for check in verdict.checks if not check.passed] == ["Data"]
    assert verdict.status == "partial"
    assert "Error" in [check.name for check in verdict.checks]
    one = np.arange(len(y)) == 7
    for other in ((x[::-1], y[::-1]), (np.where(one[:, None], -x, x), y), (x, y ^ one), (x[1:], y[1:])):
        assert "not about these examples" in str(nv.verify(stored, data=other, key=KEY))


def test_features_of_another_backbone_or_size_are_refused(stored, cropping, encoded, tmp_path):
    weights = safetensors.numpy.load_file(TINY / "dinov2/model.safetensors")
    weights["layernorm.bias"] += 1e-6
    file = checkpoint(tmp_path, "dinov2", {"preprocessor_config.json": CROPPING}) / "model.safetensors"
    safetensors.numpy.save_file(weights, file)
    run, y = nv.load(stored), encoded[1]
    for x, message in (
        (nv.pretrained.load(tmp_path).features(IMAGES), "is for the checkpoint"),
        (cropping.features(IMAGES, size=12), "size or length 8, not 12"),
        (cropping.features(IMAGES, size=8), r"crop=Crop\(resized=10"),
    ):
        for call in (
            lambda x: nv.fit(HEAD, run.prior, (x, y), key=KEY),
            lambda x: nv.certify(HEAD, run.prior, run.posterior, (x, y), key=KEY),
            lambda x: nv.verify(stored, data=(x, y)),
            lambda x: nv.predict(HEAD, run.posterior, x[:3], key=KEY),
        ):
            with pytest.raises(nv.InputError, match=message):
                call(x)


def test_a_prior_that_names_only_the_encoder_takes_any_size(cropping, encoded):
    prior = nv.Prior.at_init(HEAD, KEY, input_shape=(8,), pretrained=cropping.pretraining)
    for x in (encoded[0], cropping.features(IMAGES, size=12)):
        assert nv.deterministic.holdout(HEAD, prior, (x, encoded[1]), independent=True).certificate.n == 200


def test_a_disagreement_bound_on_rounded_features_is_partial(stored, cropping, encoded, tmp_path):
    run = nv.load(stored)
    fresh = cropping.features(np.random.default_rng(2).uniform(size=IMAGES.shape))
    options = {"key": KEY, "data": encoded, "delta": 0.05, "independent": True}
    nv.deterministic.disagreement(HEAD, run.posterior.mean, run, fresh, **options).save(tmp_path)
    assert nv.verify(tmp_path, data=encoded, unlabelled=fresh, key=KEY)
    rounded = (rounded_otherwise(encoded[0]), encoded[1])
    assert nv.verify(tmp_path, data=rounded, unlabelled=rounded_otherwise(fresh), key=KEY).status == "partial"


def test_a_format_2_run_keeps_its_features(tmp_path):
    """Its checkpoint declares the first token, but the run was certified on the mean."""
    folder = ROOT / "tests/fixtures/format-2-pretrained"
    declared = nv.pretrained.load(checkpoint(tmp_path, "bert", FIRST_TOKEN))
    tokens = np.random.default_rng(0).integers(1, 30, (300, 6))
    recorded = np.load(folder / "examples.npz")
    head = nv.load(folder / "head")
    adapters = nv.load(folder / "adapters", backbone=declared.params)
    for call in (
        lambda: nv.predict(HEAD, head.posterior, declared.features(tokens), key=KEY),
        lambda: nv.predict(declared.adapted(KEY)[0], adapters.posterior, tokens, key=KEY),
    ):
        with pytest.raises(nv.InputError, match=r"pooling='mean'.*preparation=prior.pretrained.preparation"):
            call()

    encoder = nv.pretrained.load(tmp_path, preparation=head.prior.pretrained.preparation)
    x, y, model = encoder.features(tokens), recorded["y"], encoder.adapted(KEY)[0]
    np.testing.assert_allclose(x, recorded["x"], atol=1e-6)
    np.testing.assert_array_equal(nv.predict(HEAD, head.posterior, x, key=KEY), recorded["head"])
    np.testing.assert_array_equal(
        nv.predict(model, adapters.posterior, tokens, key=KEY), recorded["adapters"]
    )
    assert nv.verify(folder / "adapters", model=model, data=(tokens, y), backbone=encoder.params, key=KEY)
    assert nv.verify(folder / "head", data=(recorded["x"], y), key=KEY)
    assert nv.verify(folder / "head", data=(rounded_otherwise(x), y), key=KEY).status == "partial"
    wrong = np.asarray(declared.features(tokens))
    assert "not about these examples" in str(nv.verify(folder / "head", data=(wrong, y), key=KEY))


def test_what_is_computed_from_features_is_a_plain_array(encoded):
    x = encoded[0]
    assert (type(x - 1), type(x.sum()), type(x.mean(axis=0))) == (np.ndarray, np.float32, np.ndarray)
    np.testing.assert_array_equal(jax.jit(jnp.negative)(x), -x)
