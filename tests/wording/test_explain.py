import dataclasses
import math
import re

import pytest


def figures(text):
    return {name: float(value.replace(",", "")) for name, value in re.findall(r"  (\S.*?)  +([\d.,]+)", text)}


def test_the_parts_add_up(run):
    certificate = run.certificate
    parts, nats = map(figures, certificate.explain().split("The complexity comes from"))
    classes = [parts.pop(f"Class {label}") for label in (0, 1)]
    assert min(classes) <= 100 * certificate.empirical_error <= max(classes)
    assert list(parts) == ["Error on the examples", "Monte Carlo slack", "Complexity"]
    assert sum(parts.values()) == pytest.approx(certificate.bound, abs=2e-4)
    assert nats["KL of Dense_0"] + nats["KL of Dense_1"] == pytest.approx(certificate.kl, abs=0.1)
    assert nats["Confidence"] == pytest.approx(math.log(2 * math.sqrt(403) / 0.0175), abs=0.05)


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"errors": 48_000}, "hardly beats guessing"),
        ({"errors": 30_000}, "The error outweighs"),
        ({"kl": 900.0}, "does not prove it"),
        ({"kl": 100.0}, "smaller network"),
        ({"kl": 1.0}, "price of having 403 examples"),
        ({"holdout_errors": 3}, "bought nothing"),
        ({"errors": 4, "trials": 403}, "More trials"),
    ],
)
def test_the_advice_fits_the_cause(run, changes, advice):
    def explained(**changes):
        stated = dataclasses.replace(
            run.certificate, **{"errors": 1000, "trials": 100_000, "kl": 20.0} | changes
        )
        stated = dataclasses.replace(stated, empirical_error=stated.errors / stated.trials)
        return dataclasses.replace(stated, bound=stated.implied_bound()).explain()

    assert advice in explained(**changes)
    assert advice not in explained(**{"errors": 20_000} if advice == "smaller network" else {})
