"""How much the file readers take. Beyond this they refuse, before they have allocated it."""

from pathlib import Path

from nonvacuous.core.errors import InputError

MAX_BYTES = 8 << 30
MAX_ROWS = 20_000_000
MAX_COLUMNS = 200_000
MAX_CELLS = 300_000_000
MAX_FEATURES = 2_000_000_000
MAX_CLASSES = 1000
MAX_LINE_LENGTH = 1 << 24

BYTES_IN_A_CELL = 8
MAX_DEFLATE_RATIO = 1040
# Any file may unpack to this many bytes. A larger one may unpack to as many as deflate can pack into it.
_ALWAYS_ALLOWED_BYTES = 128 << 20


def check_size(path: Path | str, amount: int, limit: int, what: str) -> None:
    """Refuse a file that has more than `limit` of something, which `what` names in the plural."""
    if amount > limit:
        raise InputError(
            f"{path} has {amount:,} {what}, but the limit is {limit:,}. "
            "From Python, larger data can stream from a memory-mapped array."
        )


def check_table(path: Path | str, rows: int, columns: int) -> None:
    check_size(path, columns, MAX_COLUMNS, "columns")
    check_size(path, rows, MAX_ROWS, "rows")
    check_size(path, rows * columns, MAX_CELLS, "cells")


def check_unpacked(path: Path, packed: int, unpacked: int) -> None:
    """Refuse a file of `packed` bytes that would take far more memory than its size suggests."""
    limit = min(max(_ALWAYS_ALLOWED_BYTES, MAX_DEFLATE_RATIO * packed), MAX_BYTES)
    if unpacked > limit:
        raise InputError(
            f"{path} has {packed:,} bytes that unpack to {unpacked:,} or more, but the limit is {limit:,}."
        )
