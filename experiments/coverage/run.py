"""Count how often each bound is below the truth, on problems where the truth is known exactly.

    python -m experiments.coverage.run

The same command resumes, and a larger --samples adds to the counts. The exit status is 1 if a bound is false
more often than its δ allows.
"""

import hashlib
import json
from pathlib import Path

import nonvacuous as nv
from experiments import shared
from experiments.coverage.studies import STUDIES, Study
from experiments.coverage.tally import Tally, added
from nonvacuous.progress import Update, display


def read(path: Path) -> dict[str, Tally]:
    if not path.exists():
        return {}
    with shared.reading(path):
        return {case: Tally(**sums) for case, sums in json.loads(path.read_bytes()).items()}


def source_hash() -> str:
    """The hash of the library and the studies. Counts from other code must not be added to."""
    digest = hashlib.sha256()
    for folder in (Path(nv.__file__).parent, Path(__file__).parent):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def count(name: str, samples: int, out: Path) -> None:
    """Add runs to a study's counts until it has so many, and save them after each."""
    study = STUDIES[name]
    counts = out / f"{name}.json"
    stamp = out / f"{name}.source"
    source = source_hash()
    tallies = read(counts)
    done = min((tally.runs for tally in tallies.values()), default=0)
    same_source = stamp.exists() and stamp.read_text() == source
    if 0 < done < samples and not same_source:
        raise nv.InputError(f"{counts} was counted by other code. Delete it and {stamp} to start anew.")
    with display(study.title) as progress:
        for seed in range(done, samples):
            tallies = added(tallies, study.run(seed))
            text = json.dumps({case: tally._asdict() for case, tally in tallies.items()}, indent=2)
            shared.write(out, {stamp.name: source, counts.name: f"{text}\n"})
            progress(Update("Runs", seed + 1, samples, {}))


def section(study: Study, tallies: dict[str, Tally]) -> list[str]:
    rows = []
    for case, tally in tallies.items():
        counts = [f"{number:,}" for number in (tally.runs, tally.false, tally.flattered)]
        means = [total / tally.runs for total in (tally.error, tally.truth, tally.bound)]
        figures = [f"{value:.3f}" if value < 10 else f"{value:,.0f}" for value in (*means, tally.least_gap)]
        rows.append([case, *counts, *figures])
    return [
        f"## {study.title}",
        f"{study.text} δ is {study.delta}, so {study.delta:.0%} of the bounds may be false.",
        shared.markdown(["", "Runs", "False", "Flattered", "Error", "Truth", "Bound", "Least gap"], rows),
    ]


def main() -> int:
    parser = shared.argument_parser("coverage", __doc__)
    parser.add_argument("names", nargs="*", metavar="STUDY", help=f"default: {', '.join(STUDIES)}")
    parser.add_argument("--samples", type=shared.whole_number(1, 10**9), default=1000, help="default: 1000")
    options = parser.parse_args()
    for name in options.names:
        if name not in STUDIES:
            raise nv.InputError(f"Unknown study {name!r}. Choose from: {', '.join(STUDIES)}.")
    for name in options.names or STUDIES:
        count(name, options.samples, options.out)

    paragraphs = [
        "# How often a bound is false",
        'Written by `experiments/coverage/run.py`. "False" counts the runs whose bound is below the truth, '
        'and "Flattered" those whose measured error is. The error, the truth and the bound are means over '
        "the runs. The gap is the bound less the truth.",
    ]
    too_often_false = []
    for name, study in STUDIES.items():
        tallies = read(options.out / f"{name}.json")
        if tallies:
            paragraphs += section(study, tallies)
        too_often_false += [case for case, tally in tallies.items() if not tally.is_within(study.delta)]
    shared.write_page(options.out / "table.md", paragraphs)
    if too_often_false:
        shared.report_error(f"These bounds are false too often: {'; '.join(too_often_false)}.")
        return 1
    return 0


if __name__ == "__main__":
    shared.run_script(main)
