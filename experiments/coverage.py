"""Count how often each bound is below the truth, on problems where the truth is known exactly.

python experiments/coverage.py --out runs/coverage

The same command resumes, and a larger --samples adds to the counts. The exit status is 1 if a bound is false
more often than its δ allows.
"""

import argparse
import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from covering import certificates, problems, risks, samplers, surrogates
from covering.tally import Outcome, Tally
from harness import as_script, markdown, reading, report_error, whole_number, write

import nonvacuous as nv
from nonvacuous.progress import Update, display

Tallies = Mapping[str, Tally]


class Study(NamedTuple):
    title: str
    text: str
    delta: float
    outcomes: Callable[[np.random.Generator, jax.Array], Iterator[Outcome]]


STUDIES = {
    "line": Study(
        "A problem that can be learnt",
        f"Each run draws {problems.N} examples from {len(problems.POINTS)} fixed images of six pixels. "
        f"A line gives the labels, and {problems.FLIPPED:.0%} are flipped. The stochastic networks are "
        "linear, so the true error is a finite sum of normal probabilities.",
        certificates.DELTA,
        certificates.on_line,
    ),
    "coins": Study(
        "Labels that are coin tosses",
        f"Each run draws {problems.N} images of 36 random pixels, so every network's true error is 0.5. An "
        "overfitted posterior was trained to all but ignore KL.",
        certificates.DELTA,
        certificates.on_coins,
    ),
    "risks": Study(
        "Other risks",
        f"The images are the first problem's. One class has {risks.RARE} of the {problems.N} examples. A "
        "regression's target is linear, with noise that is sometimes far beyond the cap. The truth is a sum "
        "over all the images and, for a stochastic network, over 1,000 quantiles of its output.",
        certificates.DELTA,
        risks.on_risks,
    ),
    "groups": Study(
        "Rows that come in groups",
        f"First, each of {risks.GROUPS} groups has {risks.SIZES[0]} or {risks.SIZES[1]} of those images, at "
        "random. All the labels of a group are flipped together, in a short one more often. Then, each of 32 "
        "groups is 2 or 14 near copies of one random image, whose label is a coin toss.",
        certificates.DELTA,
        risks.on_groups,
    ),
    "disagreement": Study(
        "Disagreement with a surrogate",
        "The images are the first problem's, and no label is flipped. A network is fitted to 8 of the "
        f"surrogate's 2,048 examples, and compared with it on {surrogates.INPUTS} unlabelled inputs. Half of "
        "δ is the surrogate's. The error is the share of disagreements. With the exact line as the "
        "surrogate, only the binomial limit can fail, and it may do so as often as the other half allows.",
        certificates.DELTA,
        surrogates.outcomes,
    ),
    "monte-carlo": Study(
        "The Monte Carlo step alone",
        "The posterior and the examples are fixed, and each run has another key. The truth is the exact "
        "error on those examples, and the bound is the Monte Carlo step's, from 640 trials. The sampler is "
        "in brackets.",
        samplers.DELTA,
        samplers.outcomes,
    ),
}


def read(path: Path) -> Tallies:
    with reading(path):
        stored = json.loads(path.read_bytes()) if path.exists() else {}
        return {name: Tally(**each) for name, each in stored.items()}


def source_hash() -> str:
    """The hash of the library and the studies. Counts from other code must not be added to."""
    folders = (Path(nv.__file__).parent, Path(problems.__file__).parent)
    files = (file for folder in folders for file in sorted(folder.rglob("*.py")))
    return hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()


def count(name: str, samples: int, out: Path) -> None:
    study, tallies = STUDIES[name], dict(read(out / f"{name}.json"))
    done = min((each.runs for each in tallies.values()), default=0)
    stamp, source = out / f"{name}.source", source_hash()
    with display(study.title) as progress:
        for seed in range(done, samples):
            # The seed of the data is kept apart from those that made the problems.
            outcomes = list(study.outcomes(np.random.default_rng([1, seed, 1]), jax.random.key(seed)))
            if tallies and set(tallies) != {one.name for one in outcomes}:
                raise nv.InputError(
                    f"{out / name}.json counts other cases than these. Delete it and {stamp} to start anew."
                )
            if tallies and not (stamp.exists() and stamp.read_text() == source):
                raise nv.InputError(
                    f"{out / name}.json was counted by other code. Delete it and {stamp} to start anew."
                )
            for one in outcomes:
                tallies[one.name] = tallies.get(one.name, Tally()).plus(one)
            text = json.dumps({case: each._asdict() for case, each in tallies.items()}, indent=2)
            write(out, {stamp.name: source, f"{name}.json": f"{text}\n"})
            progress(Update("Runs", seed + 1, samples, {}))


def section(study: Study, tallies: Tallies) -> list[str]:
    def cells(each: Tally) -> list[str]:
        means = (total / each.runs for total in (each.error, each.truth, each.bound))
        counts = (f"{number:,}" for number in (each.runs, each.false, each.flattered))
        return [*counts, *(f"{value:,.{3 * (value < 10)}f}" for value in (*means, each.least_gap))]

    header = ["", "Runs", "False", "Flattered", "Error", "Truth", "Bound", "Least gap"]
    allowed = f"δ is {study.delta}, so {study.delta:.0%} of the bounds may be false."
    rows = ([name, *cells(each)] for name, each in tallies.items())
    return [f"## {study.title}", f"{study.text} {allowed}", markdown([header, *rows])]


def main(names: list[str], samples: int, out: Path) -> bool:
    for name in set(names) - set(STUDIES):
        raise nv.InputError(f"Unknown study {name!r}. Choose from: {', '.join(STUDIES)}.")
    for name in names or STUDIES:
        count(name, samples, out)
    found = {study: tallies for name, study in STUDIES.items() if (tallies := read(out / f"{name}.json"))}
    parts = [
        "# How often a bound is false",
        'Written by `experiments/coverage.py`. "False" counts the runs whose bound is below the truth, and '
        '"Flattered" those whose measured error is. The error, the truth and the bound are means over '
        "the runs. The gap is the bound less the truth.",
        *(part for pair in found.items() for part in section(*pair)),
    ]
    text = "\n\n".join(parts) + "\n"
    write(out, {"table.md": text})
    print(text, end="", flush=True)
    if false := [
        name for study, rows in found.items() for name in rows if not rows[name].is_within(study.delta)
    ]:
        report_error(f"These bounds are false too often: {'; '.join(false)}.")
        sys.exit(1)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="STUDY", help=f"default: {', '.join(STUDIES)}")
    parser.add_argument("--samples", type=whole_number(1, 10**9), default=1000, help="default: 1000")
    parser.add_argument("--out", type=Path, default=Path("runs/coverage"), help="default: runs/coverage")
    as_script(lambda: main(**vars(parser.parse_args())))
