"""The benchmark's measurements as Markdown."""

from typing import Any

from harness import markdown


def report(measured: dict[str, Any]) -> str:
    machine, limits = measured["machine"], measured["limits_per_second"]
    heading = (
        f"Written by `experiments/benchmark.py` on {machine['cores']} cores ({machine['processor']}; device: "
        f"{machine['device']}), with JAX {machine['jax']}. The machine's limits were "
        f"{limits['flops'] / 1e9:.0f} GFLOP/s in matrix products, {limits['normals'] / 1e6:.0f} million "
        f"normal draws a second, and {limits['bytes'] / 1e9:.0f} GB/s of memory traffic."
    )
    rows = [["On T-600", "Ours", "Compilation", "Against", "Ratio"]]
    for row in measured["rows"]:
        ours, other = row["seconds"], row["reference_seconds"]
        ratio = f"{other / ours:,.0f}× faster" if "baseline" in row["reference"] else f"{ours / other:.2f}×"
        compilation = _time(row["compilation"])
        rows.append([row["name"], _time(ours), compilation, f"{row['reference']}: {_time(other)}", ratio])
    memory = [["Examples", "Trials", "Peak memory of the process, less its data"]]
    memory += [
        [f"{row['n']:,}", f"{row['trials']:,}", f"{row['megabytes']:.0f} MB"]
        for row in measured["certify_memory"]
    ]
    command = measured["help"]
    imports = "imports" if command["imports_jax"] else "does not import"
    ending = f"`nonvacuous --help` takes {_time(command['seconds'])} and {imports} JAX."
    return "\n\n".join(["# Benchmark", heading, markdown(rows), markdown(memory), ending]) + "\n"


def _time(seconds: float) -> str:
    units = (("h", 3600), ("min", 120), ("s", 1), ("ms", 0))
    unit = next(name for name, least in units if seconds >= least)
    return f"{seconds / {'h': 3600, 'min': 60, 's': 1, 'ms': 1e-3}[unit]:.3g} {unit}"
