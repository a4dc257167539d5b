"""Check the arithmetic on JAX's default device, then certify T-600 there and time it. It needs no network.

    python -m experiments.accelerator.run

The result is a Markdown file that is named after the device. The exit status is 1 if a check fails.
"""

import re

import jax

from experiments import shared
from experiments.accelerator.checks import CHECKS


def main() -> int:
    out = shared.argument_parser("accelerator", __doc__).parse_args().out
    outcomes = []
    for checks in CHECKS:
        for outcome in checks():
            shared.remark(f"{outcome.verdict:8}{outcome.check}: {outcome.detail}")
            outcomes.append(outcome)

    device = jax.devices()[0]
    host = shared.machine()
    rows = [[outcome.check, outcome.verdict, outcome.detail] for outcome in outcomes]
    paragraphs = [
        f"# The device {device.device_kind}",
        f"Written by `experiments/accelerator/run.py`, on the platform {device.platform}, with JAX "
        f"{jax.__version__} and {host.cores} cores of {host.processor}.",
        shared.markdown(["Check", "Outcome", "Measured"], rows, text_columns=3),
    ]
    name = "-".join(re.findall(r"[a-z0-9]+", device.device_kind.lower()))
    shared.write_page(out / f"{name}.md", paragraphs)
    return 0 if all(outcome.passed for outcome in outcomes) else 1


if __name__ == "__main__":
    shared.run_script(main)
