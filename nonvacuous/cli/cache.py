"""Keeping the command line's compiled programs between runs, in JAX's persistent cache."""

import contextlib
import os
import warnings
from pathlib import Path

MAX_BYTES = 100_000_000


def keep_compiled_programs() -> None:
    """Point JAX at the user's cache folder, unless the user has settled the matter. JAX reads this on import.

    A folder that cannot be used only means that everything is compiled anew.
    """
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    # `Path.home` raises a RuntimeError for a user without a home.
    with contextlib.suppress(OSError, RuntimeError):
        # Not NONVACUOUS_CACHE, whose data sets several users may share: whoever writes here can run code.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nonvacuous", "compiled")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # This fails on another user's folder.
        folder.chmod(0o700)
        _empty_if_full(folder)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        # A run has dozens of programs, most of them below JAX's threshold of a second.
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        # JAX compiles what it cannot read, and goes on without what it cannot write.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")


def _empty_if_full(folder: Path) -> None:
    """Start afresh above `MAX_BYTES`. JAX's own limit locks and reads the whole folder at every write."""
    programs = list(folder.glob("*-cache"))
    if sum(program.stat().st_size for program in programs) > MAX_BYTES:
        for program in programs:
            program.unlink()
