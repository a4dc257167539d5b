"""Archives, folders of IDX files, and downloads from a server on loopback."""

import functools
import gzip
import hashlib
import http.server
import io
import struct
import threading
import zipfile

import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.datasets import mnist
from nonvacuous.tables.examples import examples_of
from nonvacuous.tables.inference import learn_schema
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import read_source

IMAGES = np.random.default_rng(0).integers(256, size=(6, 2, 3), dtype=np.uint8)
LABELS = np.array([2, 0, 1, 1, 0, 2], np.uint8)


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


FILES = {
    f"{part}-{name}-ubyte": idx(array)
    for part in ("train", "t10k")
    for name, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS))
}


def assert_holds_the_images(path, **options):
    source = read_source(path, **options)
    (x, y), _ = examples_of(learn_schema(source, np.arange(6), None, Reading()), source)
    np.testing.assert_allclose(x, (IMAGES.reshape(6, -1) - IMAGES.mean()) / IMAGES.std(), rtol=1e-6)
    np.testing.assert_array_equal(y, LABELS)


@pytest.mark.parametrize("names", [("x", "y"), ("X", "Y"), ("arr_0", "arr_1"), ("pixels", "labels")])
@pytest.mark.parametrize(
    "labels",
    [LABELS, LABELS[:, None] + 7.0, np.eye(3)[LABELS], np.array(["A", "a", "b"])[LABELS]],
    ids=["numbers", "a column of floats", "one-hot", "text"],
)
def test_archives(tmp_path, monkeypatch, names, labels):
    monkeypatch.setattr("nonvacuous.tables.disclosure.MIN_SUBJECTS", 1)
    np.savez_compressed(tmp_path / "a.npz", **dict(zip(names, (IMAGES, labels), strict=True)))
    assert_holds_the_images(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES, "y": LABELS.astype(object)}, "pickled objects"),
        ({"x": IMAGES, "y": LABELS[:5]}, r"6 rows of features.*\(5,\)"),
        ({"x": np.where(np.arange(6) == 4, np.nan, 0), "y": LABELS}, "Row 4 .* nan"),
        ({"a": IMAGES, "b": LABELS}, "holds the arrays a, b"),
    ],
)
def test_a_bad_archive_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(nv.InputError, match=f"a.npz.*{message}"):
        read_source(tmp_path / "a.npz")


def test_an_archives_test_part_is_the_one_predicted(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:2], y_test=LABELS[:2])
    assert_holds_the_images(tmp_path / "a.npz")
    assert read_source(tmp_path / "a.npz", label="y_train", predicting=True).labels.tolist() == [2, 0]


def test_a_header_is_not_trusted(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**13,)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue())
    with pytest.raises(nv.InputError, match="more than the file holds"):
        read_source(tmp_path / "a.npz")


def test_a_folder_of_idx_files(tmp_path):
    with pytest.raises(nv.InputError, match="has none"):
        read_source(tmp_path)
    (tmp_path / "train-images.idx3-ubyte").write_bytes(idx(IMAGES))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS)))
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(IMAGES[:2]))
    assert_holds_the_images(tmp_path)
    assert len(read_source(tmp_path, predicting=True).x) == 2


@pytest.fixture
def mirrors(monkeypatch, tmp_path):
    """Names the mirrors to use, each by how it behaves. Returns the list of the paths that were asked for."""
    asked = []

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            _, kind, name = self.path.split("/")
            good = gzip.compress(FILES[name.removesuffix(".gz")])
            bodies = {"good": good, "page": b"<html>", "short": good[:-9], "other": idx(LABELS[::-1])}
            self.send_response(200 if kind in bodies else 403)
            self.end_headers()
            self.wfile.write(bodies.get(kind, b""))

        def log_message(self, *_):
            pass

    def use(*kinds):
        addresses = (f"http://127.0.0.1:{server.server_port}/{kind}" for kind in kinds)
        monkeypatch.setenv("NONVACUOUS_MIRRORS", " ".join(addresses))
        return asked

    monkeypatch.setattr(mnist, "_FASHION_MIRRORS", ())
    monkeypatch.setattr(mnist, "_FASHION_SUMS", {n: hashlib.sha256(b).hexdigest() for n, b in FILES.items()})
    monkeypatch.setenv("NONVACUOUS_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=functools.partial(server.serve_forever, 0.01)).start()
        yield use
        server.shutdown()


def test_a_download_takes_the_first_good_mirror_once(mirrors, tmp_path):
    asked = mirrors("forbidden", "page", "good", "other")
    for _ in range(2):
        train, _ = nv.dataset("fashion-mnist")
        np.testing.assert_allclose(train.x, IMAGES / 255, rtol=1e-7)
        assert len(asked) == 4 * 3
    (tmp_path / "fashion-mnist/train-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    assert_holds_the_images("fashion-mnist")
    assert len(asked) == 5 * 3


@pytest.mark.parametrize("kind", ["forbidden", "page", "short", "other"])
def test_a_bad_download_is_not_cached(mirrors, tmp_path, kind):
    mirrors(kind)
    with pytest.raises(nv.InputError, match=r"train-images-idx3-ubyte\.gz.*--data-dir"):
        nv.dataset("fashion-mnist")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_local_copy_needs_no_download(mirrors, tmp_path):
    asked = mirrors("good")
    for name, contents in FILES.items():
        (tmp_path / name).write_bytes(contents)
    assert_holds_the_images("fashion-mnist", folder=tmp_path)
    assert not asked
