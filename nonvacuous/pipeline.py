"""The one pipeline: a prior, then a posterior, then a certificate."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from nonvacuous.bounds.inequality import DEFAULT_DELTA
from nonvacuous.checks.independence import check_independence
from nonvacuous.core.devices import Devices
from nonvacuous.core.errors import InputError, check_probability, first_line
from nonvacuous.core.files import Folder
from nonvacuous.core.hashing import checksum, fingerprint
from nonvacuous.core.identity import Identity
from nonvacuous.core.randomness import stream, typed_key
from nonvacuous.inputs.adapters import Model, holds_weights
from nonvacuous.inputs.examples import Data, checked_data
from nonvacuous.inputs.frames import column_names, data_in_order
from nonvacuous.inputs.groups import checked_groups, unit_count
from nonvacuous.inputs.parameters import input_options
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.certify import DEFAULT_TRIALS, certify
from nonvacuous.proof.counts import Count, Sample
from nonvacuous.proof.network import Network, trace_on
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.sampler import Sampler
from nonvacuous.proof.trials import count_errors
from nonvacuous.risks.reference import Paired
from nonvacuous.risks.registry import checked_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.run import Run
from nonvacuous.runs.resuming import resumable_run
from nonvacuous.training.basis import Eigenbasis
from nonvacuous.training.fit import fit, quick_adam
from nonvacuous.training.starts import quiet_start
from nonvacuous.training.structure import structured

_BASIS = Eigenbasis(128, "kernels")
_MIN_STEPS = 4000
_MAX_BATCH = 256
_BERNSTEIN_TRIALS = 4


class _Effort(NamedTuple):
    """How long to train, and how many Monte Carlo trials to make."""

    batch_size: int
    steps: int
    trials: int


def prove(
    model: nn.Module | Callable[[jax.Array], Any],
    data: Data,
    *,
    key: jax.Array,
    risk: Risk = ERROR,
    groups: Any = None,
    delta: float = DEFAULT_DELTA,
    test: Data | None = None,
    out: Folder | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
    independent: bool = False,
) -> Run:
    """Train a stochastic network under a data-free prior, and bound its risk on new examples.

    It reads the model's structure, and chooses a structured prior around the initialisation, a start, a basis
    for every kernel and the length of training. Then it calls `fit`, and `certify` once. The certificate is
    charged for each choice about the prior. A regression, a log-loss or an excess is bounded by Bernstein's
    inequality, and any other risk by PAC-Bayes-kl.

    Args:
        model: A Linen module; or for NNX and Equinox, a function from a key to a fresh module. An instance
            of those may hold trained weights, and is refused.
        data: The features and labels, or a source of such pairs with a length and an index.
        key: Gives the initialisation and all other randomness. Fix it beforehand.
        risk: What to train for and to bound, from `nonvacuous.risks`.
        groups: Each row's group, such as its patient, if only the groups are independent.
        delta: δ, the total probability that the certificate is false.
        test: Further features and labels. The stochastic network's mean loss on their rows goes into the
            notes as "test_error". It chooses nothing.
        out: The run folder to write. The same call then resumes an interrupted run, and loads a finished
            one. A run of another model, data, key, risk or δ in that folder is refused. So is a model or a
            loss that cannot be compared with the stored one, as when it holds a callback.
        overwrite: Replace a finished run in `out`, or an unfinished one with other settings.
        progress: Called as training and the trials advance.
        independent: Your word that the examples, or their groups, are independent. Without it, rows that are
            seen to be dependent are refused before training. The certificate stores and shows it.

    Returns:
        The `Run`, with its `certificate`, `posterior` and `history`. Its notes hold the "batch_size" and the
        "steps" that were chosen.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> run = nv.prove(nv.MLP(hidden=(8,)), (x, x[:, 0] > 0), key=jax.random.key(0))
    >>> run.certificate.bound < 0.2
    True
    """
    risk = checked_risk(risk)
    check_probability("delta", delta)
    columns = column_names(data)
    if not columns:
        # A source is then read and hashed once for all the steps. A frame keeps the names of its columns.
        data = checked_data(data)
    module, prior = _initialised(model, data, key)

    # Whatever can be refused is refused before training.
    network, examples = trace_on(module, prior.mean, data, prior.frozen, risk=risk)
    risk = risk.sized(network.shape)
    numbered_groups = checked_groups(groups, len(examples.y))
    check_independence(examples, numbered_groups, risk, independent)
    if test is not None:
        test = trace_on(module, prior.mean, data_in_order(test, columns), prior.frozen, risk=risk)[1]

    n = unit_count(numbered_groups, np.arange(len(examples.y)))
    prior = structured(prior, network, examples, n, risk.classifies)
    inequality = "bernstein" if risk.suits_bernstein else "kl"
    effort = _effort(network, prior, len(examples.y), inequality)

    def train_and_certify(checkpoint: Path | None) -> Run:
        posterior, history = fit(
            module,
            prior,
            data,
            key=key,
            risk=risk,
            groups=groups,
            start=quiet_start(prior),
            optimizer=quick_adam(effort.steps),
            steps=effort.steps,
            batch_size=effort.batch_size,
            basis=_BASIS,
            inequality=inequality,
            delta=delta,
            checkpoint=checkpoint,
            progress=progress,
        )
        certificate = certify(
            module,
            prior,
            posterior,
            data,
            key=key,
            risk=risk,
            groups=groups,
            delta=delta,
            trials=effort.trials,
            inequality=inequality,
            progress=progress,
            independent=independent,
        )
        notes: dict[str, float] = {"batch_size": effort.batch_size, "steps": effort.steps}
        if test is not None:
            notes["test_error"] = count_test_errors(module, posterior, test, risk, key, effort.trials).rate
        return Run(certificate, posterior, history, notes)

    if out is None:
        return train_and_certify(None)
    check_one_host()
    loss = None
    if risk.own:
        # Its name stays when its function is edited, so it is known by its traced program.
        logits = np.zeros((1, network.outputs), np.float32)
        targets = risk.loss_targets(examples)
        loss = _digest("loss", Identity.at(risk.clipped, logits, targets[:1]))
        if isinstance(targets, Paired):
            loss = checksum([loss, fingerprint([targets.reference])])
    settings = {
        "data": examples.fingerprint(numbered_groups),
        "columns": columns,
        "key": jax.random.key_data(typed_key(key)).tolist(),
        "model": _digest("model", network.identity),
        "prior": prior.fingerprint(),
        "risk": risk.describe(),
        "loss": loss,
        "delta": float(delta),
        "test": None if test is None else test.fingerprint(),
    }
    return resumable_run(out, settings, train_and_certify, overwrite=overwrite, like=prior.mean)


def _initialised(model: Any, data: Data, key: jax.Array) -> tuple[Model, Prior]:
    """The module to certify, and the prior at its random initialisation."""
    if isinstance(model, nn.Module):
        features = checked_data(data)[0]
        return model, Prior.at_init(model, key, **input_options(features))
    if holds_weights(model):
        raise InputError(
            "An NNX or Equinox module already holds weights, which may have been trained. Pass a function "
            "that makes a fresh one, such as lambda key: Net(rngs=nnx.Rngs(key)) or lambda key: Net(key=key)."
        )
    wanted = "model must be a Linen module, or a function from a key to an NNX or Equinox module"
    if not callable(model):
        raise InputError(f"{wanted}, not a {type(model).__name__}.")
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise InputError(f"model is a class. Pass a module of that class, such as {model.__name__}().")
    # A bad key must not be blamed on the function.
    typed_key(key)
    try:
        module = model(key)
    except Exception as error:
        raise InputError(
            f"{wanted}, such as lambda key: Net(rngs=nnx.Rngs(key)) or lambda key: Net(key=key). "
            f"Calling this one with a key fails: {first_line(error)}"
        ) from error
    if isinstance(module, nn.Module):
        raise InputError("This function gives a Linen module, which needs no key. Pass the module itself.")
    if not holds_weights(module):
        raise InputError(f"{wanted}, but this function gives a {type(module).__name__}.")
    return module, Prior.at_init(model, key)


def _effort(network: Network, prior: Prior, rows: int, inequality: str) -> _Effort:
    """Spend fewer epochs and trials, and smaller batches, on a network with kernels that must be drawn.

    Its examples cost far more, and a batch shares few draws, so many small steps do better than a few large.
    """
    leaves = jax.tree.leaves(prior.mean)
    dense = {layer.slot.weights for layer in network.layers}
    if all(leaves[position].ndim < 2 for position in set(prior.free) - dense):
        min_batch, epochs, trials = 128, 40, DEFAULT_TRIALS
    else:
        min_batch, epochs, trials = 64, 20, 60_000
    if inequality == "bernstein":
        # Monte Carlo gains nothing from a small spread, so its slack would be the larger one.
        trials *= _BERNSTEIN_TRIALS
    batch_size = min_batch
    while batch_size < _MAX_BATCH and 2 * batch_size * _MIN_STEPS <= epochs * rows:
        batch_size *= 2
    return _Effort(batch_size, max(_MIN_STEPS, epochs * rows // batch_size), trials)


def _digest(name: str, identity: Identity) -> str:
    """What a run folder knows a program by. One that could change without changing it is refused."""
    if identity.opaque:
        raise InputError(
            f"The {name} has a part that cannot be compared, such as a callback, so a stored run could be "
            "another's. Leave out `out`, and call run.save."
        )
    return identity.digest


def count_test_errors(
    model: Model, posterior: Posterior, test: Data, risk: Risk, key: jax.Array, trials: int = DEFAULT_TRIALS
) -> Count:
    """Run Monte Carlo trials of the stochastic network on a test set, with a random stream of their own."""
    prior = posterior.prior
    network, examples = trace_on(model, prior.mean, test, prior.frozen, exact=True, risk=risk)
    sampler = Sampler.of("auto", network, prior)
    sample = Sample(examples, np.arange(len(examples.y)), risk.sized(network.shape)).with_reference()
    return count_errors(sampler, posterior, sample, stream(key, "test"), trials, Devices.of(None))


def check_one_host() -> None:
    """Refuse `out=` where several hosts would write the one folder."""
    if jax.process_count() > 1:
        raise InputError("On several hosts, leave out `out` and let one of them save the run.")
