"""What a certificate can bound: the expected value of a loss on new examples.

Each function here makes a `Risk`, to pass as `risk=` to `prove`, `Prior.learn`, `fit`, `certify` and
`predict`. Fix the risk, with its cap or its costs, before you look at the bound's examples.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nonvacuous.core.errors import InputError, name_characters
from nonvacuous.risks.by_class import BalancedError, ClassError
from nonvacuous.risks.costs import Cost
from nonvacuous.risks.differences import excess_of
from nonvacuous.risks.likelihood import DEFAULT_SMOOTHING, LogLoss
from nonvacuous.risks.own import LossFunction, OwnLoss
from nonvacuous.risks.quantities import AbsoluteError, SquaredError
from nonvacuous.risks.reference import FunctionReference, Reference
from nonvacuous.risks.registry import checked_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR

__all__ = [
    "Risk",
    "absolute",
    "balanced_error",
    "class_error",
    "cost",
    "custom",
    "error",
    "excess",
    "log_loss",
    "squared",
]


def error() -> Risk:
    """Make the default risk: the share of examples that are put into the wrong class.

    Returns:
        The risk. A tie for the top logit, or a logit that is not finite, is a mistake.

    >>> import numpy as np, nonvacuous as nv
    >>> def model(params, x):  # It answers class 1 for a positive x.
    ...     return x * params
    >>> data = ([[1.0], [2.0], [-1.0], [0.0]], [1, 0, 0, 0])
    >>> nv.error_rate(model, np.ones(1), data, risk=nv.risks.error())
    0.5
    """
    return ERROR


def class_error(label: int) -> Risk:
    """Make the error among one class's examples: a false-negative or a false-positive rate.

    n counts that class's examples alone. Always answering that class would score 0, so training minimises
    the balanced error, and the certificate shows the other classes' errors too.

    Args:
        label: The class's number. For one output it is 1 or True; or 0, False or −1.

    Returns:
        The risk.

    >>> import numpy as np, nonvacuous as nv
    >>> def model(params, x):  # It answers class 1 for a positive x.
    ...     return x * params
    >>> data = ([[1.0], [2.0], [3.0], [-1.0]], [1, 1, 0, 0])
    >>> nv.error_rate(model, np.ones(1), data, risk=nv.risks.class_error(0))
    0.5
    """
    return ClassError(label)


def balanced_error() -> Risk:
    """Make the mean of the classes' errors. Its bound is the mean of k bounds, each at δ/k.

    Returns:
        The risk. A class of the model's that has fewer than 8 examples is bounded by 1.

    >>> import numpy as np, nonvacuous as nv
    >>> def model(params, x):  # It answers class 1 for a positive x.
    ...     return x * params
    >>> data = ([[1.0], [2.0], [3.0], [4.0]], [1, 1, 1, 0])
    >>> nv.error_rate(model, np.ones(1), data, risk=nv.risks.balanced_error())
    0.5
    """
    return BalancedError()


def cost(matrix: Any) -> Risk:
    """Make the mean cost of a classifier's answers.

    Args:
        matrix: `matrix[true, predicted]`, in any unit. No entry may be negative.

    Returns:
        The risk. A tie, a logit that is not finite, or a class that the matrix lacks costs its largest entry.

    >>> import numpy as np, nonvacuous as nv
    >>> def model(params, x):  # It answers class 1 for a positive x.
    ...     return x * params
    >>> data = ([[1.0], [-1.0], [-2.0], [-3.0]], [0, 1, 0, 0])
    >>> nv.error_rate(model, np.ones(1), data, risk=nv.risks.cost([[0, 1], [5, 0]]))
    1.5
    """
    return Cost(matrix)


def absolute(cap: float) -> Risk:
    """Make the capped absolute error of a regression, `min(|prediction − y|, cap)`.

    Args:
        cap: In the target's own units. The bound's slack grows with it.

    Returns:
        The risk, for a model with one output.

    >>> import numpy as np, nonvacuous as nv
    >>> def model(params, x):
    ...     return x * params
    >>> data = ([[1.0], [2.0], [3.0], [4.0]], [1.0, 2.0, 5.0, 90.0])
    >>> round(nv.error_rate(model, np.ones(1), data, risk=nv.risks.absolute(cap=10)), 3)
    3.0
    """
    return AbsoluteError(cap)


def squared(cap: float) -> Risk:
    """Make the capped squared error of a regression, min((prediction − y)², cap).

    Args:
        cap: In the square of the target's units.

    Returns:
        The risk, for a model with one output.

    >>> import numpy as np, nonvacuous as nv
    >>> def model(params, x):
    ...     return x * params
    >>> data = ([[1.0], [2.0], [3.0], [4.0]], [1.0, 2.0, 5.0, 90.0])
    >>> round(nv.error_rate(model, np.ones(1), data, risk=nv.risks.squared(cap=10)), 3)
    3.5
    """
    return SquaredError(cap)


def log_loss(smoothing: float = DEFAULT_SMOOTHING) -> Risk:
    """Make the log-loss in nats, of the model's probabilities mixed with the uniform distribution.

    The model returns logits of shape (batch, classes), where one output stands for two classes. Or it returns
    (batch, tokens, vocabulary), with labels of shape (batch, tokens) in which −1 is padding. A sequence is
    then one example, and loses the mean over its tokens.

    Args:
        smoothing: α, the uniform distribution's share of the mixture. With V classes no loss exceeds ln(V/α).

    Returns:
        The risk. `predict` then gives the mixture's probabilities.

    >>> import numpy as np, nonvacuous as nv
    >>> def model(params, x):  # Both classes are equally likely.
    ...     return 0 * x * params
    >>> round(nv.error_rate(model, np.ones(1), ([[1.0], [2.0]], [1, 0]), risk=nv.risks.log_loss()), 3)
    0.693
    """
    return LogLoss(smoothing)


def excess(risk: Risk, over: Callable[[Any], Any], *, name: str | None = None, weight: float = 1) -> Risk:
    """Make the model's loss minus a fixed reference's. A bound below 0 proves that the model is better.

    Certify it with `inequality="bernstein"`, which gains wherever the two agree. Under `log_loss`, the model
    is mixed with the reference in place of the uniform distribution, and the reference is scored unsmoothed.
    A run folder does not hold the reference, so `verify` must be given the risk again.

    Args:
        risk: The loss to compare: any but one class's error and the balanced error.
        over: A function from a batch of features to the reference's outputs: logits or the quantity, as the
            model's are. It need not be written in JAX. It must not depend on the bound's examples.
        name: What the certificate calls the reference.
        weight: γ, above 0 and at most 1, to subtract only γ times the reference's loss.

    Returns:
        The risk. The reference's loss is rounded down, and a tie counts in its favour.

    >>> import numpy as np, nonvacuous as nv
    >>> def model(params, x):  # It answers class 1 for a positive x.
    ...     return x * params
    >>> data = ([[1.0], [2.0], [3.0], [-1.0]], [1, 1, 1, 0])
    >>> gain = nv.risks.excess(nv.risks.error(), over=lambda x: x - 1.5)
    >>> nv.error_rate(model, np.ones(1), data, risk=gain)
    -0.25
    """
    if not callable(over):
        raise InputError(f"over must be a function from features to outputs, not a {type(over).__name__}.")
    reference = over if isinstance(over, Reference) else FunctionReference(over)
    name = reference.name if name is None else name
    return excess_of(checked_risk(risk), name, weight, reference, reference.sha256)


def custom(
    function: LossFunction,
    maximum: float,
    *,
    minimum: float = 0,
    name: str | None = None,
    smooth: LossFunction | None = None,
) -> Risk:
    """Make the mean of a loss of your own, clipped to [`minimum`, `maximum`].

    A run folder stores only its name, so `verify` must be given it again.

    Args:
        function: (outputs, y) → the loss, in `jax.numpy`. It is applied to one example at a time: to the
            model's outputs for it, and to that example's label as you gave it, cut to 32 bits.
        maximum: The largest loss. Outputs or a loss that are not finite lose this much.
        minimum: The least loss, which may be negative.
        name: What the certificate calls the loss: letters, digits, spaces, dots and dashes. By default, the
            function's name.
        smooth: A function to train on in its place. By default training takes the function's own gradient,
            or for one without any, that of its mean under Gaussian noise.

    Returns:
        The risk.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> def model(params, x):
    ...     return x * params
    >>> def brier(outputs, y):
    ...     return (jax.nn.sigmoid(outputs[0]) - y) ** 2
    >>> score = nv.risks.custom(brier, maximum=1, name="Brier score")
    >>> data = ([[0.0], [0.0], [30.0], [-30.0]], [0, 1, 1, 0])
    >>> round(nv.error_rate(model, np.ones(1), data, risk=score), 3)
    0.125
    """
    if not callable(function) or not (smooth is None or callable(smooth)):
        raise InputError("A risk's function, and its smooth form, must be functions of (outputs, y).")
    if name is None:
        function_name = getattr(function, "__name__", "").replace("<lambda>", "")
        name = name_characters(function_name)[:60] or "loss"
    return checked_risk(OwnLoss(name, maximum, function, smooth, minimum))
