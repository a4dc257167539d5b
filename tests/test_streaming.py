import tracemalloc

import jax
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.core import chunks
from nonvacuous.training import basis, checkpoint, loop
from tests.support import SETTINGS, SMALL

KEY = jax.random.key(0)


@pytest.mark.slow
def test_a_mapped_file_gives_the_same_bits_even_if_interrupted_inside_an_epoch(
    run, data, tmp_path, monkeypatch
):
    def interrupt(update):
        if update.done == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_PIECE_BYTES", 3 * 50 * 6 * 4)
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN", 0)
    np.save(tmp_path / "x.npy", np.asfortranarray(data[0], np.float64))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r"), data[1]
    with pytest.raises(KeyboardInterrupt):
        nv.fit(SMALL, run.prior, mapped, key=KEY, **SETTINGS, checkpoint=tmp_path, progress=interrupt)
    posterior, history = nv.fit(SMALL, run.prior, mapped, key=KEY, **SETTINGS, checkpoint=tmp_path)
    assert history == run.history
    assert nv.certify(SMALL, run.prior, posterior, mapped, key=KEY) == run.certificate


@pytest.mark.slow
def test_a_mapped_file_is_never_held_whole(tmp_path, monkeypatch):
    for module, name in ((loop, "_PIECE_BYTES"), (basis, "_MAX_BYTES"), (chunks, "CPU_FLOATS")):
        monkeypatch.setattr(module, name, 1 << 20)
    x = np.memmap(tmp_path / "x", np.float16, "w+", shape=(100_000, 250))
    x[::2, 0] = 1
    data, model, on_device = (x, x[:, 0] > 0), nv.MLP(()), []
    prior = nv.Prior.at_init(model, KEY, input_shape=(250,))

    def note_device_memory(update):
        on_device.append(
            sum(array.nbytes for array in jax.live_arrays() if array.ndim == 2 and array.shape[1] == 250)
        )

    tracemalloc.start()
    try:
        posterior, _ = nv.fit(model, prior, data, key=KEY, epochs=1, progress=note_device_memory)
        certificate = nv.certify(model, prior, posterior, data, key=KEY, progress=note_device_memory)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert certificate.bound < 0.05
    # As float32 the features would take 100 MB.
    assert max(peak, *on_device) < 30e6
