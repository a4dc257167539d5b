"""Features in any form give the plain array's batches, hash and bound."""

import collections
import dataclasses
import tracemalloc

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import nonvacuous as nv
from tests.support import SETTINGS, SMALL, blobs

KEY = jax.random.key(0)
X, Y = blobs(403)


class Indexed:
    """A dataset that has nothing but a length and an index."""

    def __init__(self, item, length=403):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        assert type(row) is int
        return self.item(row)


def in_one_buffer(row, buffer=np.zeros(6, np.float32)):  # noqa: B008
    buffer[:] = X[row]
    return buffer, Y[row]


FORMS = {
    "rows": (list(X), list(Y)),
    "tuple of rows": (tuple(X), Y),
    "nested lists": (X.tolist(), Y.tolist()),
    "frame": (pd.DataFrame(X).astype({0: "float64", 1: "Float32"}), pd.Series(Y, dtype="Int64")),
    "sparse matrix": (sparse.coo_matrix(X), Y),
    "sparse array": (sparse.csc_array(np.float64(X)), Y),
    "dictionary of keys": (sparse.dok_array(X), Y),
    "dataset": Indexed(lambda row: (X[row].tolist(), int(Y[row]))),
    "dataset of dicts": Indexed(lambda row: {"image": X[row], "label": Y[row]}),
    "dataset with one buffer": Indexed(in_one_buffer),
    "dataset of features": (Indexed(X.__getitem__), Y),
    "dataset with a shape": type("Shaped", (Indexed,), {"shape": (403, 2)})(lambda row: (X[row], Y[row])),
    "list of pairs": list(zip(X, Y, strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_arrays_certificate(run, form):
    made = nv.certify(SMALL, run.prior, run.posterior, FORMS[form], key=KEY)
    assert dataclasses.replace(made, columns=()) == run.certificate
    assert bool(made.columns) == (form == "frame")


@pytest.mark.parametrize("form", ["sparse matrix", "dataset"])
def test_every_form_gives_the_arrays_posterior_and_is_verified(run, folder, form):
    assert nv.fit(SMALL, run.prior, FORMS[form], key=KEY, **SETTINGS)[1] == run.history
    assert nv.verify(folder, data=FORMS[form], key=KEY)


def data_hash(x):
    def model(params, x):
        return jax.tree.leaves(x)[0][:, 0] * params

    return nv.deterministic.holdout(model, nv.Prior.declared(np.ones(1)), (x, Y)).certificate.hashes["data"]


def test_a_frame_of_mixed_types_is_a_table_of_numbers():
    frame = pd.DataFrame({"a": X[:, 0], "b": Y * 3, "c": Y > 0})
    assert data_hash(frame) == data_hash(frame.to_numpy("float32"))


def test_a_pytrees_hash_covers_its_names():
    assert len({data_hash(x) for x in (X, {"a": X}, {"b": X}, {"a": X, "b": X})}) == 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter(zip(X, Y, strict=True)), "can only be iterated over"),
        (((row for row in X), Y), "can only be iterated over"),
        ((X, Y, Y), "must be a pair"),
        (X, "must be a pair"),
        ({"x": X, "y": Y}, "must be a pair"),
        (Indexed(X.__getitem__), "Item 0 is a ndarray"),
        (Indexed(None, 2**62), "without an end"),
        (Indexed(None, 0), "no examples"),
        (
            Indexed(lambda row: (X[row, : 6 - (row == 9)], 0)),
            r"Row 9 .* float32\[5\], but row 0 of float32\[6\]",
        ),
        (Indexed(lambda row: ([np.nan if row == 5 else 0.0], 0)), "Row 5 of the features holds nan"),
        (Indexed(lambda row: (X[row], 0), 404), "Row 403 of the dataset cannot be read"),
        ((pd.DataFrame({"a": Y, "town": "Ely"}), Y), "column 'town' must be real numbers"),
        ((pd.DataFrame({"a": pd.array([1, None], "Int64")}), [0, 1]), "Row 1 of the features holds nan"),
        ((sparse.csr_array(np.where(np.arange(403)[:, None] == 77, np.inf, X)), Y), "Row 77 "),
        (({"a": X, "b": X[1:]}, Y), r"a \(403, 6\), b \(402, 6\)"),
        ((list(X), Y[1:]), "402 labels, but the features are a list of 403 arrays"),
        (({"a": X, "ids": Y * 2**40}, Y), "of the features ids holds 1099511627776"),
    ],
)
def test_bad_data_is_named(prior, data, message):
    with pytest.raises(nv.InputError, match=message):
        nv.error_rate(SMALL, prior.mean, data)


@pytest.mark.parametrize(("part", "honest_reads"), [("features", 1), ("label", 2), ("features", 3)])
def test_a_dataset_that_changes_at_any_read_is_refused(run, part, honest_reads):
    def changing():
        reads = collections.Counter()

        def item(row):
            reads[row] += 1
            changed = row == 100 and reads[row] > honest_reads
            return X[row] + np.float32(changed and part == "features"), Y[row] ^ (changed and part == "label")

        return Indexed(item)

    with pytest.raises(nv.InputError, match="Row 100 of the dataset gave another example"):
        nv.certify(SMALL, run.prior, run.posterior, changing(), key=KEY)
    with pytest.raises(nv.InputError, match="Row 100 of the dataset gave another example"):
        nv.fit(SMALL, run.prior, changing(), key=KEY, **SETTINGS)


def test_a_dataset_that_is_reshuffled_after_the_split_is_refused(prior):
    order = np.arange(403)
    dataset = Indexed(lambda row: (X[order[row]], Y[order[row]]))
    learnt = nv.Prior.learn(SMALL, dataset, key=KEY, start=prior, steps=0)
    assert nv.deterministic.holdout(SMALL, learnt, (X, Y)).certificate.n == 202
    np.random.default_rng(0).shuffle(order)
    with pytest.raises(nv.InputError, match="other data"):
        nv.deterministic.holdout(SMALL, learnt, dataset)


@pytest.mark.slow
def test_a_sparse_matrix_is_never_dense_all_at_once():
    y = np.arange(5000) % 2
    x = sparse.csr_array((np.ones(5000, np.float32), (np.arange(5000), y)), (5000, 20_000))
    model = nn.Dense(1)
    prior = nv.Prior.at_init(model, KEY, input_shape=(20_000,))
    tracemalloc.start()
    try:
        weights, _ = nv.train(model, prior, (x, y), key=KEY, epochs=1)
        error, peak = nv.error_rate(model, weights, (x, y)), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # Dense, it would take 400 MB.
    assert (error, peak < 150e6) == (0, True)


class Text(nn.Module):
    """Its token numbers are too large for float32 to tell apart."""

    @nn.compact
    def __call__(self, x):
        words = nn.Embed(3, 4)(x["tokens"] - 2**30) * x["mask"][..., None]
        return nn.Dense(2)(words.sum(axis=1))


TEXTS = {
    "tokens": 2**30 + np.column_stack([Y, 2 + 0 * Y, 1 - Y]),
    "mask": np.tile([True, True, False], (403, 1)),
}


def test_a_pytree_goes_through_the_whole_library(tmp_path):
    shapes = {"tokens": (3,), "mask": (3,)}
    prior = nv.Prior.at_init(Text(), KEY, input_shape=shapes, input_dtype={"tokens": np.int32, "mask": bool})
    posterior, _ = nv.fit(Text(), prior, (TEXTS, Y), key=KEY, steps=200, basis=None)
    certificate = nv.certify(Text(), prior, posterior, (TEXTS, Y), key=KEY, trials=20_000)
    assert certificate.bound < 0.2
    assert np.mean(nv.predict(Text(), posterior, TEXTS, key=KEY) != Y) < 0.03

    nv.Run(certificate, posterior).save(tmp_path)
    dataset = Indexed(lambda row: (jax.tree.map(lambda leaf: leaf[row], TEXTS), Y[row]))
    assert nv.verify(tmp_path, model=Text(), data=dataset, key=KEY)
    assert nv.verify(tmp_path, model=Text()).status == nv.verify(tmp_path).status == "partial"
    unmasked = TEXTS | {"mask": np.ones((403, 3), bool)}
    assert nv.verify(tmp_path, model=Text(), data=(unmasked, Y), key=KEY).status == "failed"

    learnt = nv.Prior.learn(Text(), (TEXTS, Y), key=KEY, steps=0, decay=1)
    jax.tree.map(np.testing.assert_array_equal, learnt.mean, prior.mean)


def test_a_list_or_tuple_of_arrays_is_read_by_one_rule():
    def model(params, x):
        first, second = x.values() if isinstance(x, dict) else x
        return (first[:, 0] - second[:, 0]) * params

    prior = nv.Prior.declared(np.ones(1))
    first, second = X[:, :3], X[:, 3:]
    expected = first[:, 0] > second[:, 0]
    for labelled in ((first, second), [first, second]):
        run = nv.deterministic.holdout(model, prior, (labelled, expected))
        assert run.certificate.errors == 0
    objective = nv.objective(model, prior, ([first, second], expected), basis=None)
    params, state = objective.init()
    loss, _ = jax.eval_shape(lambda: objective(params, state, ([first, second], expected), KEY))
    assert loss.shape == ()
    rows = [{"a": a, "b": b} for a, b in zip(first, second, strict=True)]
    for unlabelled in ((first, second), [first, second[:, :2]], rows):
        np.testing.assert_array_equal(nv.deterministic.predict(model, run, unlabelled), expected)
    with pytest.raises(nv.InputError, match=r"a batch of shape \(1, 403, 3\)"):
        nv.deterministic.predict(model, run, [first, second])
