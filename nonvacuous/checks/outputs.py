"""Refusing a model that cannot be traced, or whose outputs the risk cannot read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
from flax.errors import ModifyScopeVariableError

from nonvacuous.checks.output_range import output_range
from nonvacuous.core.errors import InputError, first_line
from nonvacuous.risks.registry import checked_risk
from nonvacuous.risks.risk import Risk

if TYPE_CHECKING:
    from nonvacuous.proof.network import Network


def check_outputs(network: Network, risk: Risk) -> None:
    """Refuse outputs that the risk cannot read, such as a probability whose sign is to give the class."""
    checked_risk(risk).check_outputs(network.outputs)
    if len(network.shape) > 1 and not risk.reads_sequences:
        raise InputError(
            f"The model must return logits of shape (batch, outputs) or (batch,) for the risk {risk.name!r}, "
            f"but for a batch of one it returns {(1, *network.shape)}. For sequences, use risks.log_loss()."
        )
    if not risk.classifies or network.outputs > 1:
        return
    output = output_range(network.nested)
    if output.has_one_sign and output.low < output.high:
        sign = "negative" if output.low >= 0 else "positive"
        raise InputError(
            f"The model's one output is never {sign} after its {output.cause or 'last step'}, but the class "
            "is read from that output's sign. Return the logit, before any sigmoid or softmax."
        )


def check_logits(logits: Any) -> None:
    shape = getattr(logits, "shape", None)
    if shape is None or len(shape) > 3 or shape[:1] not in ((), (1,)) or 0 in shape:
        raise InputError(
            "The model must return logits of shape (batch, outputs), (batch,) or "
            "(batch, tokens, vocabulary), but for a batch of one it returns "
            f"{type(logits).__name__ if shape is None else shape}."
        )


@contextlib.contextmanager
def model_errors_explained(example: Any) -> Iterator[None]:
    """Turn an error in the user's model into an `InputError` that says what was tried."""
    try:
        yield
    except InputError:
        raise
    except ModifyScopeVariableError as error:
        raise InputError(
            "The model changes its state as it runs, as BatchNorm does in training. Give it "
            "use_running_average=True, or give its __call__ a switch such as train=."
        ) from error
    except Exception as error:
        batch = jax.tree.map(lambda leaf: (1, *leaf.shape), example)
        raise InputError(
            f"The model cannot be applied to its parameters and a batch of shape {batch}: {first_line(error)}"
        ) from error
