"""Any file gives a clear refusal or the right result, in little memory, and never a lower bound."""

import contextlib
import copy
import gzip
import json
import math
import shutil
import struct
import tracemalloc
import warnings

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nonvacuous as nv
from nonvacuous import deterministic
from nonvacuous.datasets.mnist import read_idx
from nonvacuous.deterministic import coding
from nonvacuous.tables.sources import read_source
from tests.runs.support import restate
from tests.runs.test_format_1 import FIXTURES, RUNS, data_of
from tests.support import forge

KEY = jax.random.key(0)
DELETE = object()
VALUES = [
    *(DELETE, None, True, False, "", "x", "nan", "\ud800\n", [], {}, [[1]], [0, 0], [1] * 99, {"a": 1}),
    *(0, 1, 2, -1, 4096, 10**9, 2**53, 10**30, 10**400, 0.0, 0.5, 1.0, -0.5, 5e-324, 1e99, 1e308, -1e308),
    *(math.nan, math.inf, json.loads("[" * 150 + "]" * 150)),
    *("stochastic", "occam", "holdout", "margin", "linear", "zero", "declared", "float32", "object", "rbg"),
]
# What verify takes on trust, since it was declared beforehand or cannot be counted again.
TRUSTED = {"delta", "delta_monte_carlo", "inequality", "constants", "errors", "trials"}
TRUSTED |= {("prior", "grid"), ("details", "radius")}
TYPES = ["F64", "F32", "F16", "BF16", "F8_E4M3", "I32", "U32", "U8", "BOOL", "C64", "x"]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing")


@pytest.fixture(scope="module")
def runs():
    return {name: nv.load(FIXTURES / name) for name in RUNS}


@contextlib.contextmanager
def little_memory(limit=32 << 20):
    """A warning counts too. As an error, the readers would catch it and pass it off as a refusal."""
    tracemalloc.start()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            yield
        assert tracemalloc.get_traced_memory()[1] < limit
        assert not [str(each.message) for each in caught if each.category is RuntimeWarning]
    finally:
        tracemalloc.stop()


def patched(contents, rng):
    at = rng.integers(len(contents) + 1)
    if at < len(contents) and rng.random() < 0.5:
        return contents[:at] + bytes([contents[at] ^ 1 << rng.integers(8)]) + contents[at + 1 :]
    return contents[:at] + rng.bytes(rng.integers(4)) + contents[at + pick(rng, [0, 1, 2, 8, 10**6]) :]


def pick(rng, items):
    return items[rng.integers(len(items))]


# Hypothesis favours small numbers, and so would keep to the start of each file.
generators = st.integers(0, 2**64).map(np.random.default_rng)


def idx_or_none(path, contents, most_bytes):
    path.write_bytes(contents)
    with little_memory(16 << 20), contextlib.suppress(nv.InputError):
        return read_idx(path, most_bytes)
    return None


@settings(max_examples=100)
@given(
    st.sampled_from([b"\0\0\x08"] * 4 + [b"\0\0\x0d", b"\x1f\x8b\x08"]),
    st.lists(st.integers(0, 3) | st.sampled_from([2**16, 2**31, 2**32 - 1]), max_size=4)
    | st.lists(st.just(1), min_size=60, max_size=70),
    st.sampled_from([0, 0, 0, -1, 1]),
    st.booleans(),
)
def test_an_idx_file_with_any_header(scratch, magic, shape, surplus, zipped):
    body = bytes(range(max(0, min(math.prod(shape), 200) + surplus)))
    contents = magic + struct.pack(f">B{len(shape)}I", len(shape), *shape) + body
    array = idx_or_none(scratch / "idx", gzip.compress(contents) if zipped else contents, 2**62)
    whole = magic == b"\0\0\x08" and 0 < len(shape) <= 64 and len(body) == math.prod(shape)
    if array is None:
        # NumPy refuses some empty shapes.
        assert not (whole and body)
    else:
        assert whole
        assert (list(array.shape), array.tobytes()) == (shape, body)


@given(generators, st.booleans())
def test_a_folder_of_damaged_idx_files(scratch, rng, zipped):
    files = {
        "train-images-idx3-ubyte": struct.pack(">4B3I", 0, 0, 8, 3, 3, 2, 2) + bytes(range(12)),
        "train-labels-idx1-ubyte": struct.pack(">4BI", 0, 0, 8, 1, 3) + bytes(range(3)),
    }
    damaged = pick(rng, list(files))
    for name, contents in files.items():
        packed = gzip.compress(contents, mtime=0) if zipped else contents
        (scratch / name).write_bytes(patched(packed, rng) if name == damaged else packed)
    with little_memory(16 << 20), contextlib.suppress(nv.InputError):
        source = read_source(scratch)
        assert (source.x.shape, source.labels.shape) == ((3, 2, 2), (3,))
        # Only a gzipped file has a checksum.
        assert not zipped or source.x.tobytes() + source.labels.tobytes() == bytes([*range(12), 0, 1, 2])


def test_a_gzip_bomb_is_not_unpacked(scratch):
    zeros = gzip.compress(bytes(1 << 20)) * 1000
    for size in (5, 1000 << 20):
        header = gzip.compress(struct.pack(">4BI", 0, 0, 8, 1, size))
        assert idx_or_none(scratch / "idx", header + zeros, 1 << 20) is None


@settings(max_examples=50)
@given(generators, st.sampled_from(coding.CODES))
def test_any_bits_are_refused_or_decode_to_finite_weights(runs, rng, code):
    prior = runs["structured-occam"].prior
    size = rng.integers(1, 40) if code == "entropy" else 33 * int(code[-2:]) // 8 + pick(rng, [0, 0, -1, 1])
    contents = np.packbits(rng.random(8 * size) < pick(rng, [0.02, 0.5, 0.9])).tobytes()
    if code == "entropy":
        body = bytes([size]) + contents
        contents = body + coding.checksum(prior, body)
    with little_memory(), contextlib.suppress(nv.InputError):
        params = deterministic.decode(prior, contents, code)
        assert jax.tree.map(np.shape, params) == jax.tree.map(np.shape, prior.mean)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))


def copied(name, scratch):
    shutil.rmtree(scratch / name, ignore_errors=True)
    return shutil.copytree(FIXTURES / name, scratch / name)


def places(tree, prefix=()):
    children = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    return [place for key, child in children for place in [(*prefix, key), *places(child, (*prefix, key))]]


def put(tree, place, value):
    for key in place[:-1]:
        tree = tree[key]
    if value is DELETE:
        del tree[place[-1]]
    else:
        tree[place[-1]] = copy.copy(value)


def edit_record(folder, place, value):
    """As a cheat would, who then makes the bound follow from the figures if they still have one."""
    forge(folder, lambda record: put(record, place, value))
    if place not in {("bound",), ("empirical_error",)}:
        with contextlib.suppress(KeyError, TypeError, ArithmeticError):
            restate(folder, lambda record: None)


def outcome(folder, data):
    """Load and print a run, and return what `verify` found, or None for a clear refusal."""
    run = verification = None
    with little_memory():
        with contextlib.suppress(nv.NonvacuousError):
            run = nv.load(folder)
        if run is not None:
            assert all([str(run.certificate), run.certificate.explain(), repr(run)])
        with contextlib.suppress(nv.NonvacuousError):
            verification = nv.verify(folder, data=data, key=KEY)
    if verification is not None:
        assert run is not None or not verification
        assert verification or len(str(verification).splitlines()) == len(verification.checks) + 1
    return verification


@given(generators)
def test_damaged_bytes_are_refused_or_change_nothing(runs, scratch, rng):
    name = pick(rng, list(RUNS))
    path = pick(rng, sorted(copied(name, scratch).iterdir()))
    path.write_bytes(patched(path.read_bytes(), rng))
    with little_memory():
        try:
            run = nv.load(path.parent)
        except nv.DamagedRunError:
            assert nv.verify(path.parent).status == "failed"
            return
    honest = runs[name]
    for part in ("certificate", "history", "notes", "encoding"):
        assert getattr(run, part) == getattr(honest, part)
    for ours, theirs in ((run.prior.mean, honest.prior.mean), (weights_of(run), weights_of(honest))):
        jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def weights_of(run):
    return run.posterior.blocks if run.certificate.kind == "stochastic" else run.networks


def check_an_edited_record(scratch, name, rng, data):
    folder = copied(name, scratch)
    stored = json.loads((folder / "certificate.json").read_bytes())
    del stored["checksum"]
    place = pick(rng, places(stored))
    edit_record(folder, place, pick(rng, VALUES))
    verification = outcome(folder, data)
    if verification and place[0] not in TRUSTED and place[:2] not in TRUSTED:
        assert verification.certificate.bound >= RUNS[name][1]


@settings(max_examples=60)
@given(generators)
def test_any_edited_record_gives_a_verdict(scratch, rng):
    check_an_edited_record(scratch, pick(rng, ["table", "learnt-holdout", "margin"]), rng, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["isotropic", "implicit-vote", "structured-occam", "learnt-holdout", "margin"]
)
@settings(max_examples=25)
@given(st.integers(0, 2**64))
def test_no_edited_record_is_verified_with_a_lower_bound(scratch, name, seed):
    check_an_edited_record(scratch, name, np.random.default_rng([seed, len(name)]), data_of(name))


@settings(max_examples=40)
@given(generators)
def test_any_edited_header_of_arrays_gives_a_verdict(scratch, rng):
    path = pick(rng, sorted(copied("margin", scratch).glob("*.safetensors")))
    contents = path.read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:end])
    honest = copy.deepcopy(header)
    place = pick(rng, places(header))
    put(header, place, pick(rng, TYPES if place[-1] == "dtype" else VALUES))
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + contents[end:])
    assert outcome(path.parent, None).status == "failed" or header == honest


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("isotropic", ("guessing_errors",), "", "guessing_errors"),
        ("isotropic", ("kl_by_layer",), {"a": 1e308, "b": 1e308}, "kl_by_layer"),
        ("isotropic", ("assumptions",), "ab", "assumptions"),
        ("isotropic", ("assumptions", 0), [], "assumptions"),
        ("isotropic", ("example", "shape"), [1] * 99 + [6], "shape"),
        ("isotropic", ("posterior", "blocks", 0, "transposed"), 0.5, "transposed"),
        ("isotropic", ("posterior", "grid_index"), 1e308, "grid_index"),
        ("isotropic", ("prior", "grid", "top"), [], "top must be a number"),
        ("learnt-holdout", ("bound",), 0, "bound"),
        ("margin", ("bound",), 1e308, "bound"),
        ("float16-occam", ("kl",), 1e308, "kl"),
        ("implicit-vote", ("details", "kl", 0), 1e308, "details"),
        ("implicit-vote", ("details", "seed"), "\ud800", "details"),
        ("table", ("encoding", "columns", 0, "centre"), "nan", "centre"),
        ("table", ("encoding", "decimal"), "x", "decimal"),
        ("table", ("encoding", "skip"), [], "skip"),
    ],
    ids=lambda value: "/".join(map(str, value)) if isinstance(value, tuple) else "",
)
def test_an_impossible_value_is_named(scratch, name, place, value, message):
    folder = copied(name, scratch)
    edit_record(folder, place, value)
    with pytest.raises(nv.DamagedRunError, match=f"is damaged: .*{message}"):
        nv.load(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "side", "stride"), [("cnn-single-draw", 4 * 10**6, 10**6), ("filter-bank", 4096, 4096)]
)
def test_a_built_in_model_is_not_run_on_a_huge_stated_example(scratch, name, side, stride):
    folder = copied(name, scratch)
    edit_record(folder, ("example", "shape"), [side, side])
    edit_record(folder, ("model", "stride"), stride)
    assert outcome(folder, None).status == "partial"
