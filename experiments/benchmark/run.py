"""Time the parts of T-600 and of other models beside this machine's limits. Run nothing else meanwhile.

python -m experiments.benchmark.run
"""

import json
import os
from typing import NamedTuple

import jax

import nonvacuous as nv
from experiments import shared
from experiments.benchmark import architectures, floors, fresh, jobs
from experiments.benchmark.clock import Timing, side_by_side
from experiments.benchmark.floors import Work

# The examples and the trials at which the memory of `certify` is measured.
MEMORY_SIZES = ((55_000, 165_000), (55_000, 1_650_000), (550_000, 1_650_000))


class Comparison(NamedTuple):
    name: str
    timing: Timing
    reference: str
    reference_seconds: float

    def cells(self) -> list[str]:
        against = f"{self.reference}: {duration(self.reference_seconds)}"
        ratio = f"{self.timing.seconds / self.reference_seconds:.2f}×"
        return [self.name, duration(self.timing.seconds), duration(self.timing.compilation), against, ratio]


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def with_floors(times: dict[str, Timing], limits: Work, n: int) -> list[Comparison]:
    certifying = floors.certificate(n, jobs.TRIALS, jobs.DIRECTIONS).floor(limits)
    sampled_step = times["sampled steps"].divided(jobs.STEPS)
    return [
        Comparison(f"Certificate with {jobs.TRIALS:,} trials", times["certificate"], "floor", certifying),
        Comparison(
            'A step that samples every layer (`sampler="local"`)',
            sampled_step,
            "floor",
            floors.sampled_step(jobs.BATCH_SIZE, jobs.DIRECTIONS).floor(limits),
        ),
        Comparison(
            "A step of `paper`",
            times["paper steps"].divided(jobs.STEPS),
            "floor",
            floors.paper_step(jobs.PAPER.batch_size).floor(limits),
        ),
        Comparison(
            "A step of `objective` in a user's loop",
            times["own loop"].divided(jobs.STEPS),
            "`fit`",
            sampled_step.seconds,
        ),
    ]


def with_a_tenth(times: dict[str, Timing]) -> list[Comparison]:
    def ten_times(stage: str, what: str, job: str) -> Comparison:
        name = f"{stage.capitalize()}, one pass, ten times the {what}"
        return Comparison(name, times[job], "5,500 examples, 600 units", times[f"{stage}, small"].seconds)

    return [
        ten_times("training", "examples", "sampled steps"),
        ten_times("training", "parameters", "training, wide"),
        ten_times("certifying", "examples", "certifying, long"),
        ten_times("certifying", "parameters", "certifying, wide"),
    ]


def of_architectures(
    rows: dict[str, architectures.Row], times: dict[str, Timing], limits: Work
) -> list[Comparison]:
    return [
        Comparison(name, times[name].divided(row.repeats), "floor", row.work.floor(limits))
        for name, row in rows.items()
    ]


def main() -> None:
    parser = shared.argument_parser("benchmark", __doc__)
    parser.add_argument("--rounds", type=shared.whole_number(1, 99), default=5, help="default: 5")
    options = parser.parse_args()
    # The measurements in new processes share this one's accelerator.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    data, _ = nv.binary_mnist()
    weights = jobs.sgd_solution(nv.MLP(), data)
    probes = floors.probes()
    stopwatches = {name: probe.stopwatch for name, probe in probes.items()} | jobs.stopwatches(data, weights)
    rows = architectures.rows()
    stopwatches |= {name: row.stopwatch for name, row in rows.items()}
    times = side_by_side(stopwatches, options.rounds)
    limits = floors.limits(probes, times)

    built_in, bound = shared.in_a_new_process(fresh.quick_certificate, nv.MLP(), weights)
    own_weights = jobs.sgd_solution(fresh.OwnModule(), data)
    own, own_bound = shared.in_a_new_process(fresh.quick_certificate, fresh.OwnModule(), own_weights)
    comparisons = [
        *with_floors(times, limits, len(data.y)),
        Comparison(
            f"A user's own module, from SGD to a bound of {own_bound}, compilation included",
            own,
            f"built-in MLP, to {bound}",
            built_in.seconds,
        ),
        *with_a_tenth(times),
    ]
    memory = [
        (n, trials, shared.in_a_new_process(fresh.certify_memory, n, trials)) for n, trials in MEMORY_SIZES
    ]
    help_seconds, imports_jax = fresh.help_command()

    figures = {
        "limits_per_second": limits._asdict(),
        "work": {name: row.work._asdict() for name, row in rows.items()},
        "timings": {name: timing._asdict() for name, timing in times.items()},
    }
    shared.write(options.out, {"figures.json": json.dumps(figures, indent=2) + "\n"})
    paragraphs = [
        "# Benchmark",
        f"Written by `experiments/benchmark/run.py` on {shared.machine()}, with JAX {jax.__version__} and "
        f"the device {jax.devices()[0].device_kind}. The machine's limits were {limits.flops / 1e9:.0f} "
        f"GFLOP/s in matrix products, {limits.normals / 1e6:.0f} million normal draws a second, and "
        f"{limits.bytes / 1e9:.0f} GB/s of memory traffic.",
        shared.markdown(
            ["On T-600", "Ours", "Compilation", "Against", "Ratio"], [each.cells() for each in comparisons]
        ),
        "The floors below count matrix products, normal draws, and reading the examples and the parameters. "
        "They count nothing for activation functions, normalisation or pooling.",
        shared.markdown(
            ["As `prove` runs them", "Ours", "Compilation", "Against", "Ratio"],
            [each.cells() for each in of_architectures(rows, times, limits)],
        ),
        shared.markdown(
            ["Examples", "Trials", "Peak memory of the process, less its data"],
            [[f"{n:,}", f"{trials:,}", f"{megabytes:.0f} MB"] for n, trials, megabytes in memory],
        ),
        f"`nonvacuous --help` takes {duration(help_seconds)} and "
        f"{'imports' if imports_jax else 'does not import'} JAX.",
    ]
    shared.write_page(options.out / "table.md", paragraphs)


if __name__ == "__main__":
    shared.run_script(main)
