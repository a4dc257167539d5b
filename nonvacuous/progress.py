"""Following a long call: what `progress=` is told, and a display of it for the terminal."""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from nonvacuous.core.errors import InputError, printable

if TYPE_CHECKING:
    from nonvacuous.proof.posterior import Posterior

_SHOWN = {"error": "error {:.4f}", "kl": "KL {:,.0f}"}
_SECONDS_BETWEEN_LINES = 15


class _Figures(NamedTuple):
    stage: str
    done: int
    total: int
    estimates: Mapping[str, float]


class Update(_Figures):
    """How far a stage has come, with running estimates. None of them is a certificate.

    Attributes:
        stage: Its name, such as "Monte Carlo".
        done: How many of its steps or trials are done.
        total: How many it has in all.
        estimates: By name, such as "error" and "kl".
        posterior: In PAC-Bayes training, a function that gives the posterior after `done` steps. It is None
            in other stages, and for all but the last of a group of short epochs. It is no part of the tuple.
    """

    posterior: Callable[[], Posterior] | None = None


Progress = Callable[[Update], None]


def silent(update: Update) -> None:
    """Ignore the update."""


def check_progress(progress: object) -> None:
    """Refuse an argument `progress=` that cannot be called."""
    if not callable(progress):
        raise InputError(
            f"progress must be a function that takes an update, such as print, not {progress!r}."
        )


@contextlib.contextmanager
def display(title: str) -> Iterator[Progress]:
    """Show progress on standard error: bars on a terminal, and a line now and then in a pipe or a log.

    Args:
        title: Printed above it.

    Returns:
        A context manager, which gives the function to pass as `progress=`.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> with nv.progress.display("Training") as progress:
    ...     posterior, _ = nv.fit(model, prior, (x, x[:, 0] > x[:, 1]), key=key, steps=300, progress=progress)
    """
    was_interrupted = False

    # Python drops a Ctrl-C that lands in one of JAX's garbage-collection hooks. The next update repeats it.
    def interrupt(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    def advance(update: Update) -> None:
        if was_interrupted:
            raise KeyboardInterrupt
        show(update)

    previous = signal.getsignal(signal.SIGINT)
    if previous is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        with _display(title) as show:
            yield advance
    finally:
        signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def _display(title: str) -> Iterator[Progress]:
    # Every long call imports this file, and few draw bars.
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False)
    if not console.is_terminal or console.is_dumb_terminal:
        _log(printable(title))
        yield _lines()
        return
    console.print(printable(title), style="bold", soft_wrap=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        bars.TextColumn("{task.fields[estimates]}", markup=False),
    )
    with bars.Progress(*columns, console=console, refresh_per_second=4) as shown:
        tasks: dict[str, bars.TaskID] = {}

        def advance(update: Update) -> None:
            if update.stage not in tasks:
                tasks[update.stage] = shown.add_task(
                    update.stage, total=update.total, completed=update.done, estimates=""
                )
            shown.update(tasks[update.stage], completed=update.done, estimates=_estimates(update))

        yield advance


def _lines() -> Progress:
    """Log each stage when it ends, and now and then before."""
    last_logged: dict[str, float] = {}

    def advance(update: Update) -> None:
        now = time.monotonic()
        waited = now - last_logged.setdefault(update.stage, now)
        if update.done and (update.done == update.total or waited > _SECONDS_BETWEEN_LINES):
            last_logged[update.stage] = now
            line = f"{update.stage} {100 * update.done // update.total:3}%  {_estimates(update)}"
            _log(line.rstrip())

    return advance


def _log(line: str) -> None:
    # A log that is closed or full is no reason to lose a run.
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def _estimates(update: Update) -> str:
    """The running error and KL. The running bound is left out: it could be taken for a certificate."""
    return "  ".join(
        form.format(update.estimates[name]) for name, form in _SHOWN.items() if name in update.estimates
    )
