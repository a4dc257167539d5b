"""Time whole commands, each in a new process. Run nothing else meanwhile.

    python -m experiments.commands.run [--only JOB]

Each job writes a page of its own.
"""

import cProfile
import os
import pstats
import runpy
import sys
import tempfile
import time
from pathlib import Path

import jax

from experiments import shared
from experiments.commands.bench import Bench

SECOND_TABLES = 3
# The function of the library in which all the checks for dependent rows run.
CHECKS = "signs_of_dependence"


def second_table(bench: Bench) -> list[str]:
    """What the programs that one table leaves in the cache save on another of the same shape."""
    first_file = bench.write_csv(rows=500, features=10, seed=0)
    cache = bench.new_folder()
    first = bench.quickest(["certify", first_file], cache, keep=True)
    rows = [["The first", first.hidden_layers, f"{first.seconds:.1f} s", "", "", ""]]
    for seed in [1] if bench.quick else range(1, 1 + SECOND_TABLES):
        file = bench.write_csv(rows=500, features=10, seed=seed)
        cold = bench.quickest(["certify", file])
        warm = bench.quickest(["certify", file], cache)
        times = [f"{cold.seconds:.1f} s", f"{warm.seconds:.1f} s"]
        ratios = [f"{warm.seconds / first.seconds:.2f}", f"{warm.seconds / cold.seconds:.2f}"]
        rows.append([f"A second, from seed {seed}", warm.hidden_layers, *times, *ratios])
    header = ["Table", "Hidden layers", "Cold", "Warm", "Warm ÷ the first", "Warm ÷ its own cold run"]
    return [
        "# `certify` on a second table of 500 rows and 10 features",
        f"{bench.method} A cold run has an empty cache, and a warm one has only the first table's. "
        "The command chooses each table's hidden layers, and compiles anew for other ones.",
        shared.markdown(header, rows, text_columns=2),
    ]


def large_csv(bench: Bench) -> list[str]:
    rows = 2000 if bench.quick else 1_000_000
    # Every digit of a float64, as pandas writes it.
    file = bench.write_csv(rows, features=50, seed=0, number_format="%.17g")
    megabytes = Path(file).stat().st_size / 1e6
    title = (
        f"# `certify` on a large CSV, with an empty cache: {rows:,} rows, 50 features, {megabytes:,.0f} MB"
    )
    return [title, bench.method, bench.quickest(["certify", file]).as_markdown()]


def reproduce(bench: Bench) -> list[str]:
    cost = bench.quickest(_reproduce_t600(bench))
    return ["# `reproduce T-600`, with an empty cache", bench.method, cost.as_markdown()]


def checks(bench: Bench) -> list[str]:
    """The share is measured within one run, since two runs of a command differ by more than it."""
    profile = shared.in_a_new_process(_profiled, bench, _reproduce_t600(bench))
    checking = profile.func_profiles[CHECKS]
    return [
        "# The checks for dependent rows in `reproduce T-600`",
        "This is one run under Python's profiler. The checks took "
        f"{checking.cumtime:.1f} s of its {profile.total_tt:.0f} s of processor time: "
        f"{checking.cumtime / profile.total_tt:.1%}.",
    ]


def _reproduce_t600(bench: Bench) -> list[str]:
    return ["reproduce", "T-600", "--sgd-epochs", "1"] if bench.quick else ["reproduce", "T-600"]


def _profiled(bench: Bench, arguments: list[str]) -> pstats.StatsProfile:
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["XDG_CACHE_HOME"] = str(bench.new_folder())
    sys.argv = ["nonvacuous", *bench.completed(arguments, bench.new_folder())]
    profile = cProfile.Profile(time.process_time)
    try:
        profile.runcall(runpy.run_module, "nonvacuous", run_name="__main__")
    except SystemExit as ended:
        if ended.code:
            raise
    return pstats.Stats(profile).get_stats_profile()


JOBS = {"second-table": second_table, "large-csv": large_csv, "reproduce": reproduce, "checks": checks}


def main() -> None:
    parser = shared.argument_parser("commands", __doc__)
    parser.add_argument("--only", action="append", choices=JOBS, help="a job; by default, all")
    parser.add_argument("--repeats", type=shared.whole_number(1, 100), default=2, help="default: 2")
    parser.add_argument("--quick", action="store_true", help="tiny jobs, to try the script")
    options = parser.parse_args()

    source = f"Written by `experiments/commands/run.py` on {shared.machine()}, with JAX {jax.__version__}."
    if options.quick:
        source += " With `--quick` the jobs are cut short, so these figures say nothing."
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), options.repeats, options.quick)
        bench.warm_up()
        for job in options.only or JOBS:
            shared.write_page(options.out / f"{job}.md", [*JOBS[job](bench), source])


if __name__ == "__main__":
    shared.run_script(main)
