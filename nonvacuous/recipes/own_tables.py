"""The checks of `nonvacuous certify`, without its training."""

from __future__ import annotations

from collections.abc import Sequence

from nonvacuous.core.files import Folder


def table_warnings(
    path: Folder,
    *,
    label: str | None = None,
    group: str | None = None,
    missing: Sequence[str] = (),
    remarks: bool = True,
) -> tuple[str, ...]:
    """Give what would stop `nonvacuous certify` on a classifier's table, and its warnings, without training.

    Args:
        path: The table's file.
        label: The labels' column. By default one with a usual name, or the last.
        group: The column that names each row's patient, or other independent source.
        missing: Cells that stand for no number, such as "-999" or "age=99".
        remarks: Also give the warnings that would not stop the command.

    Returns:
        Sentences on what in the table speaks against the assumptions.

    >>> import tempfile, numpy as np
    >>> from nonvacuous.recipes import table_warnings
    >>> x = np.random.default_rng(0).normal(size=(200, 4))
    >>> copies = np.column_stack([x, x[:, 0] > 0]).repeat(2, axis=0)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savetxt(f"{folder}/copies.csv", copies, delimiter=",")
    ...     found = table_warnings(f"{folder}/copies.csv")
    >>> found[0][:40]
    '200 of the 400 rows repeat the features '
    """
    from nonvacuous.runs.schema import Layout
    from nonvacuous.tables.options import Options
    from nonvacuous.tables.preparation import prepare_file
    from nonvacuous.tables.reading import Reading

    table = prepare_file(path, Layout(), Reading(label, group=group, missing=tuple(missing)), Options())
    stops = tuple(sign.seen for sign in table.signs)
    return stops + table.warnings if remarks else stops
