import math
import re
import zlib

import flax.linen as nn
import jax
import mpmath
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import nonvacuous as nv
from nonvacuous import deterministic
from nonvacuous.deterministic import coding
from nonvacuous.deterministic.drawn import drawn
from tests.runs.support import failed, replace_network, restate
from tests.support import SMALL, Built, blobs, dense_gaussian, diagonal, scrambled, true_kl_inverse

KEY = jax.random.key(0)
BARE = nv.MLP((8,), bias=False)
KINDS = ["single-draw", "vote", "occam", "margin", "holdout"]


@pytest.fixture(scope="module")
def runs(run, prior, data):
    layers = run.posterior.mean["params"]
    weights = {"params": {name: {"kernel": layer["kernel"]} for name, layer in layers.items()}}
    return {
        "single-draw": deterministic.single_draw(SMALL, prior, run.posterior, data, key=KEY, draws=3),
        "vote": deterministic.vote(SMALL, prior, run.posterior, data, key=KEY, members=3),
        "occam": deterministic.occam(SMALL, prior, run.posterior.mean, data),
        "margin": deterministic.margin(BARE, weights, data, radius=10, gamma=1),
        "holdout": deterministic.holdout(
            SMALL, nv.Prior.learn(SMALL, data, key=KEY, steps=50, decay=1), data
        ),
    }


def wrong(model, params, data):
    return (np.asarray(model.apply(params, data[0]))[:, 0] > 0) != data[1]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_saved_loaded_and_verified(runs, data, folder, kind):
    run = runs[kind]
    run.save(folder, overwrite=True)
    assert (folder / "posterior.safetensors").exists() == (kind in ("single-draw", "vote"))
    again = nv.load(folder)
    assert again.certificate == run.certificate
    jax.tree.map(np.testing.assert_array_equal, again.networks, run.networks)
    assert nv.verify(folder, data=data)
    assert nv.verify(folder).status == "partial"
    assert not re.search("stochastic|Monte Carlo", f"{run.certificate}{run.certificate.explain()}")
    assert ("before any draw was scored" in str(run.certificate)) == (kind in ("single-draw", "vote"))
    parts = re.findall(r"  ([\d.]+)(?:  #*)?$", run.certificate.explain(), re.MULTILINE)
    assert sum(map(float, parts)) == pytest.approx(run.certificate.bound, abs=2e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["errors", "kl", "selection_cost"])
def test_a_flattering_figure_with_consistent_arithmetic_fails(runs, data, tmp_path, kind, name):
    def edit(record):
        record[name] += -1 if record[name] >= 1 else 1
        if name in record["details"]:
            record["details"][name][0] -= 1

    runs[kind].save(tmp_path)
    restate(tmp_path, edit)
    assert nv.verify(tmp_path, data=data).status == "failed"


def test_the_posteriors_mean_cannot_pass_for_a_draw(runs, data, tmp_path):
    run = runs["single-draw"]
    subject = type(run.subject)(run.prior, (run.posterior.mean,), run.posterior)
    with pytest.raises(nv.InputError, match="another posterior or network"):
        nv.Run(run.certificate, subject).save(tmp_path)
    run.save(tmp_path)
    replace_network(tmp_path, jax.tree.leaves(run.posterior.mean))
    assert failed(nv.verify(tmp_path)) == ["Draw"]


@pytest.mark.parametrize(("where", "check"), [("another leaf", "Draw"), ("the same leaf", "Error")])
def test_huge_weights_do_not_excuse_a_network_that_was_never_drawn(data, tmp_path, where, check):
    """The scale of a weight that no example uses costs nothing."""
    x = np.pad(data[0], ((0, 0), (0, 1)))
    y = data[1]
    good = np.float32([-1, 1, 0, 0, 0, 0, 0])
    kernel = -10 * good
    spare = np.zeros(1, np.float32)
    (spare if where == "another leaf" else kernel)[-1] = 1e9
    prior = nv.Prior.declared([kernel, spare])
    zeros = [np.zeros(7), np.zeros(1)]
    run = deterministic.single_draw(linear, prior, diagonal(prior, zeros, zeros), (x, y), key=KEY, draws=1)
    run.save(tmp_path)
    assert nv.verify(tmp_path, model=linear, data=(x, y))

    trained = np.asarray(run.params[0]) + 20 * good
    replace_network(tmp_path, [trained, run.params[1]])
    restate(tmp_path, lambda record: record.update(errors=int(((x @ trained > 0) != y).sum()), classes=[]))
    assert nv.load(tmp_path).certificate.bound < run.certificate.bound / 2
    assert failed(nv.verify(tmp_path, model=linear, data=(x, y))) == [check]


def linear(params, x):
    return x @ params[0]


def test_a_draws_log_ratio_against_dense_densities(prior, data):
    posterior = scrambled(SMALL, prior, data, 0.7, basis=nv.Eigenbasis(3))
    outside = []
    for number in range(20):
        params, log_ratio = drawn(posterior, "00", number)
        moved, expected = jax.tree.leaves(jax.tree.map(np.subtract, params, prior.mean)), 0
        for block in posterior.blocks:
            whitened = np.float64(block.slot.gather(moved)) / float(posterior.scale(block))
            columns = whitened.T if block.basis is not None else [whitened.ravel()]
            for z, (mean, covariance) in zip(columns, dense_gaussian(block), strict=True):
                expected += stats.multivariate_normal(mean, covariance).logpdf(z) - stats.norm.logpdf(z).sum()
            if block.basis is not None:
                outside += list(np.ravel(np.linalg.svd(block.basis)[0][:, 3:].T @ whitened))
        assert log_ratio == pytest.approx(expected, abs=1e-3)
    # The directions that are not stored keep the prior's noise.
    assert stats.kstest(outside, "norm").pvalue > 1e-3


def test_the_bounds_of_a_draw_and_a_vote_against_mpmath(runs, data):
    def bound(params, log_ratio):
        nats = log_ratio + mpmath.log(200 * 3 * 2 * mpmath.sqrt(403) / 0.035)
        return true_kl_inverse(mpmath.mpf(int(wrong(SMALL, params, data).sum())) / 403, max(nats, 0) / 403)

    single, vote = runs["single-draw"], runs["vote"]
    members = [bound(*each) for each in zip(vote.networks, vote.certificate.details["kl"], strict=True)]
    assert 0 <= single.certificate.bound - min(members) < 2e-6
    assert 0 <= vote.certificate.bound - 2 * sum(members) / 3 < 4e-6
    majority = sum(wrong(SMALL, params, data).astype(int) for params in vote.networks) >= 2
    np.testing.assert_array_equal(deterministic.predict(SMALL, vote, data[0]) != data[1], majority)
    with pytest.raises(nv.InputError, match="about a vote"):
        _ = vote.params


def test_holdout_agrees_with_scipy(runs, data):
    run = runs["holdout"]
    rows = run.prior.bound_rows(data)
    errors = int(wrong(SMALL, run.params, data)[rows].sum())
    limit = stats.binomtest(errors, 202, alternative="less").proportion_ci(1 - 0.035).high
    assert 0 <= run.certificate.bound - limit < 2e-6


@pytest.mark.parametrize(
    ("code", "inequality"), [("entropy", "kl"), ("float32", "kl"), ("float16", "linear")]
)
def test_occam_counts_the_bytes_of_the_file(run, prior, data, tmp_path, code, inequality):
    made = deterministic.occam(SMALL, prior, run.posterior.mean, data, code=code, inequality=inequality)
    made.save(tmp_path)
    contents = (tmp_path / "network.bin").read_bytes()
    error = wrong(SMALL, deterministic.decode(prior, contents, code), data).mean()
    c = (8 * len(contents) * math.log(2) - math.log(0.035)) / 403
    linear = min((error + weight * c) / (1 - 1 / (2 * weight)) for weight in np.linspace(0.501, 3, 10_000))
    assert made.certificate.bound == pytest.approx(
        linear if inequality == "linear" else float(true_kl_inverse(error, c)), abs=1e-5
    )
    assert len(contents) < 30 if code == "entropy" else len(contents) == 65 * int(code[-2:]) // 8


@pytest.fixture(scope="module")
def tapered():
    return nv.Prior.at_init(SMALL, KEY, input_shape=(6,), structure={"Dense_0": nv.Taper(1, 2, (2, 3))})


def random_leaves(prior, seed):
    rng = np.random.default_rng(seed)
    most, share = 2 ** rng.integers(21), rng.uniform() ** 2
    return [
        coding.Quantised(
            int(rng.integers(-200, 201)),
            rng.integers(-most, most + 1, shape) * (rng.uniform(size=shape) < share),
        )
        for shape in map(np.shape, jax.tree.leaves(prior.mean))
    ]


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_decoding_inverts_encoding_and_any_damage_is_refused(tapered, seed):
    leaves = random_leaves(tapered, seed)
    contents = coding.encode(tapered, leaves)
    jax.tree.map(np.testing.assert_array_equal, coding.read_levels(tapered, contents), leaves)
    at, flipped = seed % len(contents), bytearray(contents)
    flipped[at] ^= 1 << seed % 8
    # Since neither a shorter nor a longer file is read, the code is prefix-free.
    for damaged in (bytes(flipped), contents[:at], contents + bytes([seed % 256])):
        with pytest.raises(nv.InputError, match="damaged"):
            deterministic.decode(tapered, damaged)


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.binary(max_size=3))
def test_damage_with_a_fresh_checksum_is_refused_or_read(tapered, seed, patch):
    body = bytearray(coding.encode(tapered, random_leaves(tapered, seed))[:-4])
    at = seed % len(body)
    body[at : at + 2] = patch
    try:
        leaves = coding.read_levels(
            tapered, bytes(body) + zlib.crc32(bytes.fromhex(tapered.fingerprint()) + body).to_bytes(4)
        )
    except nv.InputError:
        return
    assert len(body) >= len(coding.encode(tapered, leaves)) - 4


def test_a_file_is_not_decoded_against_another_prior(runs):
    other = nv.Prior.at_init(SMALL, jax.random.key(77), input_shape=(6,))
    with pytest.raises(nv.InputError, match="another prior"):
        deterministic.decode(other, runs["occam"].subject.code)
    with pytest.raises(nv.InputError, match="bytes, not a str"):
        deterministic.decode(other, "network.bin")


def test_weights_that_the_file_cannot_hold_are_refused(prior, data):
    large = jax.tree.map(lambda leaf: leaf + 1e6, prior.mean)
    with pytest.raises(nv.InputError, match="too large for the code 'float16'"):
        deterministic.occam(SMALL, prior, large, data, code="float16")
    with pytest.raises(nv.InputError, match="Dense_0, which is frozen"):
        deterministic.occam(SMALL, nv.Prior.declared(prior.mean, frozen=["Dense_0"]), large, data)


def test_the_margin_bound_takes_nnx_and_whole_numbers(runs, data):
    layers = [nnx.Linear(*shape, use_bias=False, rngs=nnx.Rngs(0)) for shape in ((6, 8), (8, 1))]
    for layer, kernel in zip(layers, jax.tree.leaves(runs["margin"].params), strict=True):
        layer.kernel[...] = kernel
    module, x = nnx.Sequential(layers[0], nnx.relu, layers[1]), data[0].round()
    ours = deterministic.margin(module, module, (np.int32(x), data[1]), radius=jax.numpy.float32(12))
    theirs = deterministic.margin(BARE, runs["margin"].params, (x, data[1]), radius=12)
    assert ours.certificate.bound == theirs.certificate.bound


def test_the_margin_bound_from_its_definition(runs, data):
    run = runs["margin"]
    first, second = (np.float64(leaf) for leaf in jax.tree.leaves(run.params))
    beta = math.sqrt(np.linalg.svd(first)[1][0] * np.linalg.svd(second)[1][0])
    limit = min(beta / 2, 1 / (4 * math.e * 10 * 2 * beta)) / math.sqrt(2 * 8 * math.log(4 * 2 * 8))
    sigma = 2 ** (math.floor(8 * math.log2(limit)) / 8)
    kl = sum(np.sum((each * beta / np.linalg.svd(each)[1][0]) ** 2) for each in (first, second)) / (
        2 * sigma**2
    )
    loss = np.mean((2 * data[1] - 1) * (np.maximum(data[0] @ first, 0) @ second)[:, 0] <= 1)
    expected = loss + 4 * math.sqrt((kl + math.log(512 * 2048 * 6 * 403 / 0.035)) / 402)
    assert run.certificate.bound == pytest.approx(expected, rel=1e-6)
    assert f"says nothing: the bound is {int(expected):,}." in run.certificate.guarantee
    assert 1 < deterministic.margin(BARE, run.params, data, radius=10).certificate.bound < expected


def test_another_kind_refuses_the_margin_bounds_prior_as_verify_would(runs, data):
    with pytest.raises(nv.InputError, match="its own prior at 0"):
        deterministic.holdout(BARE, runs["margin"].prior, data)


def bare(width, x):
    return nn.Dense(width, use_bias=False)(x)


@pytest.mark.parametrize(
    ("model", "radius", "message"),
    [
        (SMALL, 10, "without biases"),
        (BARE, 2, "beyond the radius"),
        (BARE, math.nan, "must be a positive number"),
        (Built(lambda x: bare(1, nn.tanh(bare(4, x)))), 10, "computes dot_general, tanh"),
        (Built(lambda x: bare(1, bare(4, nn.relu(x)))), 10, "in turn"),
        (Built(lambda x: bare(1, nn.relu(bare(4, x[:, :3])))), 10, "in turn"),
        (Built(lambda x: bare(1, nn.relu(bare(4, x.astype("int32"))))), 10, "convert_element_type"),
        (Built(lambda x: bare(1, jax.numpy.maximum(bare(4, x), -100))), 10, "in turn"),
    ],
)
def test_a_network_that_the_margin_bound_does_not_cover_is_refused(data, model, radius, message):
    with pytest.raises(nv.InputError, match=message):
        deterministic.margin(model, model.init(KEY, data[0]), data, radius=radius)


@pytest.mark.slow
def test_nothing_certifies_random_labels():
    x, y = blobs(60)[0], np.random.default_rng(5).integers(2, size=60)
    model = nv.MLP((200,))
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,))
    weights, _ = nv.train(model, prior, (x, y), key=KEY, epochs=4000)
    posterior, _ = nv.fit(model, prior, (x, y), key=KEY, start=weights, steps=100)
    assert nv.error_rate(model, weights, (x, y)) < 0.05
    for run in (
        deterministic.single_draw(model, prior, posterior, (x, y), key=KEY, draws=30),
        deterministic.vote(model, prior, posterior, (x, y), key=KEY),
        deterministic.occam(model, prior, weights, (x, y)),
    ):
        assert run.certificate.bound >= 0.5


@pytest.mark.slow
def test_the_commands_certify_and_use_one_drawn_network(command, tmp_path):
    x, y = blobs(300)
    np.savez(tmp_path / "blobs.npz", x=x, y=y)
    assert command("certify", "blobs.npz", "--draws", 3)[0] == 2
    status, printed, _ = command(
        "certify", "blobs.npz", "--single-draw", "--hidden", 4, "--steps", 50, "--out", "a"
    )
    assert (status, "the one drawn network errs" in printed) == (0, True)
    assert command("verify", "a", "--data", "blobs.npz")[0] == 0
    assert command("predict", "a", "blobs.npz")[1] == command("predict", "a", "blobs.npz")[1]
    options = ("--single-draw", "--draws", 2, "--steps", 2, "--sgd-epochs", 0)
    assert command("reproduce", *options, "--out", "b")[0] == 0
    assert nv.load_summary(tmp_path / "b/T-600").certificate.details["draws"] == 2
