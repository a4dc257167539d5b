import os
import sys
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import settings

import nonvacuous as nv
from nonvacuous.cli.app import main
from tests.support import SETTINGS, SMALL, blobs

# Scripts, which doctest collection must not import.
collect_ignore = ["on_many_devices.py", "fixtures"]

# Small problems spend nearly all their time compiling. The variable carries the setting to child processes.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Let the workers and all their child processes share what any of them compiles, for this run only."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="compiled-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_make_parametrize_id(val, argname):
    """Keep a file's bytes out of a test's name. Workers must agree on names, and gzip stores the time."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="module", autouse=True)
def _room_to_compile():
    """Each compiled program maps memory, and on Linux a process crashes at 65,530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()


@pytest.fixture(scope="session")
def data():
    return blobs(403)


@pytest.fixture(scope="session")
def prior():
    return nv.Prior.at_init(SMALL, jax.random.key(0), input_shape=(6,))


@pytest.fixture(scope="session")
def run(prior, data):
    key = jax.random.key(0)
    posterior, history = nv.fit(SMALL, prior, data, key=key, **SETTINGS)
    return nv.Run(nv.certify(SMALL, prior, posterior, data, key=key), posterior, history, {"by": "tests"})


@pytest.fixture
def folder(run, tmp_path):
    run.save(tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command line in a folder of its own, and returns its status, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["nonvacuous", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def optimised():
    """Compile as users do, for tests of rounding and for real data."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
