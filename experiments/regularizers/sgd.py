"""The paper's SGD on T-600, with a regulariser added."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

import nonvacuous as nv
from nonvacuous import variants

MODEL = nv.MLP((600,))
_EPOCHS = 20
_BATCH_SIZE = 100
_VALIDATION_EXAMPLES = 5000


@dataclasses.dataclass(frozen=True)
class Regulariser:
    """The strengths are customary ones, and were not tuned. A run stores these fields as its settings.

    Attributes:
        decay: Weight decay toward 0.
        decay_toward_start: Weight decay toward the initialisation.
        dropout: The rate for the hidden units.
        least_gain: Training stops after an epoch that lowers the validation error by less than this.
    """

    name: str
    label: str
    decay: float = 0.0
    decay_toward_start: float = 0.0
    l1: float = 0.0
    dropout: float = 0.0
    least_gain: float | None = None


REGULARISERS = (
    Regulariser("none", "Nothing"),
    Regulariser("weight-decay", "Weight decay, 0.001", decay=1e-3),
    Regulariser("toward-init", "Decay toward the initialisation, 0.001", decay_toward_start=1e-3),
    Regulariser("l1", "L1, 0.0001", l1=1e-4),
    Regulariser("dropout", "Dropout, 0.5", dropout=0.5),
    Regulariser("early-stopping", "Early stopping", least_gain=0.002),
)


def trained(regulariser: Regulariser, start: Any, data: Any, key: jax.Array) -> tuple[Any, int]:
    """The weights that SGD reaches from `start`, and how many epochs it ran."""
    optimizer = optax.chain(
        optax.add_decayed_weights(regulariser.decay),
        variants.decay_toward(start, regulariser.decay_toward_start),
        optax.sgd(0.01, momentum=0.9),
    )

    def loss(params: Any, x: jax.Array, y: jax.Array, key: jax.Array) -> jax.Array:
        first = params["params"]["Dense_0"]
        last = params["params"]["Dense_1"]
        hidden = jax.nn.relu(x @ first["kernel"] + first["bias"])
        if regulariser.dropout:
            kept = 1 - regulariser.dropout
            hidden *= jax.random.bernoulli(key, kept, hidden.shape) / kept
        penalty = regulariser.l1 * optax.tree.norm(params, 1) if regulariser.l1 else 0
        logits = (hidden @ last["kernel"] + last["bias"])[:, 0]
        return jnp.mean(jax.nn.softplus((1 - 2 * y) * logits)) + penalty

    @jax.jit
    def epoch(params: Any, state: Any, x: jax.Array, y: jax.Array, batches: jax.Array, key: jax.Array) -> Any:
        def step(carry: Any, inputs: Any) -> Any:
            params, state = carry
            rows, key = inputs
            updates, state = optimizer.update(jax.grad(loss)(params, x[rows], y[rows], key), state, params)
            return (optax.apply_updates(params, updates), state), None

        carry, _ = jax.lax.scan(step, (params, state), (batches, jax.random.split(key, len(batches))))
        return carry

    n = len(data.y) if regulariser.least_gain is None else len(data.y) - _VALIDATION_EXAMPLES
    x, y = jax.device_put(data)
    params = start
    state = optimizer.init(start)
    previous_error = 1.0
    for number, (order_key, dropout_key) in enumerate(jax.random.split(key, (_EPOCHS, 2)), 1):
        batches = jax.random.permutation(order_key, n).reshape(-1, _BATCH_SIZE)
        params, state = epoch(params, state, x, y, batches, dropout_key)
        if regulariser.least_gain is not None:
            error = nv.error_rate(MODEL, params, data.take(slice(n, None)))
            if previous_error - error < regulariser.least_gain:
                return params, number
            previous_error = error
    return params, _EPOCHS
