"""`nonvacuous verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nonvacuous as nv
from nonvacuous.cli.output import Verdict, say
from nonvacuous.progress import display

_STATUS = {"verified": 0, "failed": 1, "partial": 3}


def verify(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder, which holds certificate.json.")],
    data: Annotated[
        Path | None,
        Option(
            "--data",
            "--data-dir",
            metavar="DATA",
            help="What was given to certify, an NPZ file, or a folder with MNIST, Fashion-MNIST or CIFAR-10.",
        ),
    ] = None,
    unlabelled: Annotated[
        Path | None,
        Option(metavar="FILE", help="For a run by disagreement, an NPZ or NPY file of its inputs."),
    ] = None,
) -> None:
    """Recompute a run's hashes, KL, error and bound from its stored arrays."""
    with display(f"Verifying {folder}") as progress:
        verification = nv.verify(folder, data=data, unlabelled=unlabelled, progress=progress)
    from nonvacuous.runs.class_names import with_labels
    from nonvacuous.runs.record import stored_encoding

    say(with_labels(verification, stored_encoding(folder) if verification else None))
    raise Verdict(_STATUS[verification.status])
