"""What the scripts that make many small certificates in one process have in common."""

import argparse
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import flax.linen as nn
import jax
import numpy as np
from harness import as_script, cost_of, remark, whole_number, write, write_timing

import nonvacuous as nv
from nonvacuous import deterministic


class Outcome(NamedTuple):
    certificate: nv.Certificate
    notes: Mapping[str, Any]


class Study(NamedTuple):
    """Runs by their folder's name, each with its notes and what makes it; and the report of them all."""

    runs: Mapping[str, tuple[Mapping[str, Any], Callable[[], nv.Run]]]
    table: Callable[[Mapping[str, Outcome]], list[str]]
    figure: Callable[[Mapping[str, Outcome]], Any]


def main(
    description: str | None,
    name: str,
    study: Callable[..., Study],
    add_options: Callable[[argparse.ArgumentParser], None] = lambda parser: None,
) -> NoReturn:
    """Run a script. `study` is given the seed, and the added options by name."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=whole_number(0, 2**32 - 1), default=0, help="default: 0")
    parser.add_argument("--out", type=Path, default=Path("runs", name), help=f"default: runs/{name}")
    add_options(parser)
    options = vars(parser.parse_args())
    seed, out = options.pop("seed"), options.pop("out")
    as_script(lambda: _carry_out(name, functools.partial(study, **options), seed, out))


def _carry_out(name: str, plan: Callable[[int], Study], seed: int, out: Path) -> bool:
    # Without matplotlib this fails now, and not after training.
    from nonvacuous.plots import as_png

    study, began = plan(seed), time.perf_counter()
    missing = [
        each
        for each, (notes, _) in study.runs.items()
        if not nv.is_finished(out / each, notes, overwrite=False)
    ]
    for number, each in enumerate(missing, 1):
        remark(f"{number} of {len(missing)}: {each}")
        _make(out / each, *study.runs[each])
    if missing:
        write_timing(out, began, resumed=len(missing) < len(study.runs))
    stored = {each: nv.load_summary(out / each) for each in study.runs}
    outcomes = {name: Outcome(each.certificate, each.notes) for name, each in stored.items()}
    closing = f"Written by `experiments/{name}.py`, with seed {seed}. The whole script: {cost_of(out)}."
    text = "\n\n".join([*study.table(outcomes), closing]) + "\n"
    write(out, {"table.md": text, "figure.png": as_png(study.figure(outcomes))})
    print(text, end="", flush=True)
    return True


def _make(folder: Path, notes: Mapping[str, Any], make: Callable[[], nv.Run]) -> None:
    def job(_: Path) -> nv.Run:
        run = make()
        return nv.Run(run.certificate, run.subject, run.history, {**notes, **run.notes})

    nv.resumable_run(folder, notes, job, overwrite=False)


def held_out_error(model: nn.Module, run: nv.Run, test: Any, key: jax.Array, passes: int = 1) -> float:
    """The test error of the very network, or vote, that a run certifies."""
    if run.certificate.kind != "stochastic":
        return float(np.mean(deterministic.predict(model, run, test.x) != test.y))
    x, y = test.take(np.tile(np.arange(len(test.y)), passes))
    return float(np.mean(nv.predict(model, run.posterior, x, key=key) != y))
