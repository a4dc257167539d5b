"""The stochastic network, or Gibbs classifier, which draws fresh weights for each prediction."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nonvacuous.bounds.inequality import Inequality, monte_carlo_bound
from nonvacuous.bounds.relaxations import INEQUALITIES
from nonvacuous.core.devices import Devices, to_host
from nonvacuous.core.errors import InputError, check_choice, check_probability
from nonvacuous.core.randomness import stream
from nonvacuous.inputs.adapters import Model
from nonvacuous.predictions import predict
from nonvacuous.proof.counts import Count
from nonvacuous.proof.figures import Figures, GridIndex, bars, figure, nats_in_words
from nonvacuous.proof.kind import Check, Evaluation, Kind, Measurement, agreement, hashes_of
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.sampler import Sampler, SamplerName
from nonvacuous.proof.trials import count_errors
from nonvacuous.risks.risk import Risk

# As many as Dziugaite and Roy (2017) draw.
DEFAULT_TRIALS = 150_000
# The probability that fresh draws fail an honest run.
FALSE_ALARM = 1e-6
# A folder that states few trials must not thereby blunt the check of its error.
_MIN_TRIALS, _MAX_TRIALS = 20_000, 3_000_000
_SAMPLERS = {
    "local": "each dense layer's outputs were sampled exactly",
    "weights": "every weight was drawn",
    "mixed": "some dense layers' outputs were sampled exactly, and the other weights drawn",
}
_MAX_LAYERS = 8


@dataclass(frozen=True)
class Stochastic(Kind):
    """The kind that `certify` makes, whose arguments these fields are. It bounds the Gibbs risk."""

    trials: int = DEFAULT_TRIALS
    delta_monte_carlo: float | None = None
    sampler: SamplerName = "auto"

    name, predictor = "stochastic", "the stochastic network"
    inequalities, takes_own_inequality = INEQUALITIES, True
    has_posterior, stored_as, risks = True, "posterior", "bounded"

    def measure(self, on: Evaluation) -> Measurement:
        spent = on.setting.delta / 2 if self.delta_monte_carlo is None else self.delta_monte_carlo
        check_split(on.setting.delta, spent)
        posterior, devices, key = on.posterior, Devices.of(on.devices), stream(on.key, "certify")
        sampler = Sampler.of(self.sampler, on.network, on.prior)
        if devices.spans_hosts:
            facts: dict[str, Any] = {
                "data": on.sample.examples.fingerprint(on.sample.groups),
                "risk": on.sample.risk.describe(),
                **hashes_of(posterior),
                "key": to_host(key),
            }
            facts |= {**vars(self), "delta": on.setting.delta, "model": on.network.identity.digest}
            devices.check_same_on_all_hosts(facts)
        count = count_errors(sampler, posterior, on.sample, key, self.trials, devices, on.progress)
        how = sampler.description(posterior)
        return Measurement(posterior, count, posterior.kl(), {}, float(spent), how, posterior.kl_by_layer())

    def selection_cost(self, prior: Prior, grid_index: GridIndex, details: Mapping[str, Any]) -> float:
        return prior.selection_cost(grid_index)

    def error_bound(self, stated: Figures) -> float:
        count = (stated.errors / stated.maximum, stated.trials)
        return monte_carlo_bound(*count, stated.delta_monte_carlo, stated.constants, stated.candidates)

    def check_figures(self, stated: Figures) -> None:
        check_choice("sampler", stated.sampler, _SAMPLERS)
        check_split(stated.delta, stated.delta_monte_carlo)
        if stated.kl < 0:
            raise InputError(f"A certificate's kl cannot be {stated.kl}.")

    def check_kl(self, stated: Figures, subject: Posterior) -> list[Check]:
        return [agreement("KL", subject.kl(), stated.kl)]

    def check_error(self, stated: Figures, subject: Posterior, on: Evaluation) -> Check:
        """Count fresh trials. The two estimates agree if their confidence intervals meet."""
        sampler, key = Sampler.of("auto", on.network, on.prior), stream(on.key, "verify")
        trials, devices = min(max(stated.trials, _MIN_TRIALS), _MAX_TRIALS), Devices.of(on.devices)
        fresh = count_errors(sampler, subject, on.sample, key, trials, devices, on.progress)
        level = FALSE_ALARM / 4 / (2 + len(stated.classes))
        # A balanced error's trials are not alike in weight, so it is judged by its classes alone.
        allowed = (
            math.inf if stated.bounded.by_class else _tolerance(stated.count, fresh, stated.maximum, level)
        )
        ours, theirs = (figure(stated, rate) for rate in (fresh.rate, stated.empirical_error))
        detail = f"{ours} in {fresh.trials:,} fresh trials, against {theirs} stated"
        beside = {
            f"class {first.label}": (Count(first.errors, first.trials), Count(second.errors, second.trials))
            for first, second in zip(stated.count.classes, fresh.classes, strict=False)
            if first.trials and second.trials
        }
        if fresh.capped is not None:
            at_cap = [Count((each.capped or 0) * each.trials, each.trials) for each in (stated.count, fresh)]
            beside["the share at the cap"] = (at_cap[0], at_cap[1])
        for name, (then, now) in beside.items():
            if abs(then.rate - now.rate) > _tolerance(then, now, 1, level):
                return Check("Error", False, f"{detail}; {name} has {now.rate:.5f}, not {then.rate:.5f}")
        detail += (
            f"; the tolerance is {figure(stated, allowed)}" if allowed < math.inf else "; each class agrees"
        )
        return Check("Error", abs(fresh.rate - stated.empirical_error) <= allowed, detail)

    def predict(self, model: Model, subject: Posterior, x: Any, key: Any, risk: Risk) -> Any:
        return predict(model, subject, x, key=key, risk=risk)

    def summary(self, stated: Figures) -> dict[str, str]:
        mean, at_most = (
            figure(stated, stated.empirical_error),
            figure(stated, self.loss_bound(stated), upper=True),
        )
        return {
            f"{stated.bounded.noun} on them": f"{mean}, and at most {at_most}",
            "Trials": f"{stated.trials:,}; {_SAMPLERS[stated.sampler]}",
            "KL": nats_in_words(stated, "the prior"),
            "Delta": f"{stated.delta}, of which {stated.delta_monte_carlo} is spent on Monte Carlo",
        }

    def terms(self, stated: Figures) -> dict[str, float]:
        (name, error), at_most = next(iter(super().terms(stated).items())), self.loss_bound(stated)
        return {
            name: error,
            "Monte Carlo slack": at_most - error,
            "Complexity": max(stated.bound - at_most, 0),
        }

    def advice(self, stated: Figures, inequality: Inequality) -> list[str]:
        if (confidence := inequality.confidence_cost(stated.setting)) is None:
            return []
        layers = sorted(stated.kl_by_layer.items(), key=lambda item: -item[1])
        nats = {f"KL of {name}": each for name, each in layers[:_MAX_LAYERS]} or {"KL": stated.kl}
        if rest := layers[_MAX_LAYERS:]:
            nats[f"KL of {len(rest)} more"] = sum(each for _, each in rest)
        nats |= {"Choosing the prior": stated.selection_cost, "Confidence": confidence}
        steps = (f"  - {each}" for each in _next_steps(stated, confidence, *self.terms(stated).values()))
        return ["The complexity comes from these nats:", *bars(nats, "{:,.1f}"), "What to try next:", *steps]


def _tolerance(stated: Count, fresh: Count, most: float, level: float) -> float:
    """The distance between two estimates at which their confidence intervals just meet."""
    low, high = sorted((stated, fresh), key=lambda count: count.rate)
    up = monte_carlo_bound(low.errors / most, low.trials, level) - low.rate / most
    spare = max(high.trials - high.errors / most, 0)
    return most * (up + monte_carlo_bound(spare, high.trials, level) - spare / high.trials)


def check_split(delta: float, spent: float) -> None:
    check_probability("delta_monte_carlo", spent)
    if spent >= delta:
        raise InputError(f"delta_monte_carlo, {spent}, must be less than the total delta, {delta}.")


def _next_steps(
    stated: Figures, confidence: float, error: float, slack: float, complexity: float
) -> Iterator[str]:
    guess, holdout, noun = stated.guessing_error, stated.holdout_bound, stated.bounded.noun.lower()
    if guess and error > 0.9 * guess:
        yield (
            "The network hardly beats guessing, even on these examples. Check that the features say "
            "something about the labels, and that they are scaled to about 1."
        )
        if stated.capped and holdout is None:
            yield "A target that is far from 1 in size needs Prior.learn, or the MLP's centre= and scale=."
    elif guess and stated.bound >= guess:
        yield "The network beats guessing on these examples, but the bound does not prove it for new ones."
    if error > complexity:
        yield f"The {noun} outweighs the complexity. Try longer training, a wider network or better features."
    elif stated.kl < stated.selection_cost + confidence:
        yield f"The complexity is mostly the price of having {stated.n:,} {stated.unit}s. More would cut it."
    else:
        yield (
            f"The complexity outweighs the {noun}. Try more {stated.unit}s, longer training or a smaller "
            "network, starting with the layer that has the most KL."
        )
    if holdout is None and complexity > 0.02 * stated.maximum:
        yield "A prior learnt on a part of the rows (Prior.learn, --prior learnt) is usually much tighter."
    elif holdout is not None and holdout <= stated.bound:
        yield "PAC-Bayes bought nothing here: the prior's own network has the lower bound."
    if slack > 0.03 * stated.bound and slack > 0.0005 * stated.maximum:
        yield "More trials would cut the Monte Carlo slack: four times as many halve it."
    yield "Decide on the prior's rows or on other data. The best of K certificates needs delta/K for each."
