"""Optimisers and training states as users have them, and who is blamed when the numbers are not finite."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from optax import contrib

import nonvacuous as nv
from tests.support import Built

KEY = jax.random.key(0)
LINEAR = nv.MLP(())
ADAM = optax.adam(0.1)
PRIOR = nv.Prior.at_init(LINEAR, KEY, input_shape=(6,))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.polyak_sgd(), 2),
        optax.apply_if_finite(optax.inject_hyperparams(optax.adam)(0.1), 3),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    ],
    ids=["a wrapper that needs the value", "nested wrappers", "a line search"],
)
def test_an_unusual_optimiser_trains(optimizer, data):
    _, history = nv.train(LINEAR, PRIOR, data, key=KEY, optimizer=optimizer)
    assert history[-1]["error"] < 0.05


@pytest.mark.slow
def test_a_wrapper_trains_a_posterior(data):
    _, history = nv.fit(LINEAR, PRIOR, data, key=KEY, optimizer=optax.MultiSteps(ADAM, 2), steps=200)
    assert history[-1]["estimate"] < 0.2


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.lookahead(ADAM, 5, 0.5), "optimiser cannot be used here"),
        (optax.masked(ADAM, {"params": True}), "not in the model's own tree"),
        (contrib.dpsgd(0.1, 1, 1, 0), "one gradient for each batch"),
        (
            optax.GradientTransformation(lambda _: 0, lambda grads, *_: (grads, np.ones(2))),
            "changes the shapes",
        ),
        (optax.adam, "must come from optax"),
    ],
)
def test_one_that_cannot_work_is_refused(optimizer, message, data):
    with pytest.raises(nv.InputError, match=message):
        nv.train(LINEAR, PRIOR, data, key=KEY, optimizer=optimizer)


def test_a_train_state_is_taken_with_its_other_collections(data):
    class State(TrainState):
        batch_stats: dict
        key: jax.Array

    model = Built(lambda x: nn.Dense(2)(nn.BatchNorm(use_running_average=True)(x)))
    variables = jax.tree.map(lambda leaf: leaf + 0.5, model.init(KEY, data[0]))
    state = State.create(apply_fn=model.apply, tx=ADAM, key=KEY, **variables)
    prior = nv.Prior.declared(state)
    assert prior.fingerprint() == nv.Prior.declared(variables).fingerprint()
    assert nv.error_rate(state, state, data) == np.mean(
        model.apply(variables, data[0]).argmax(axis=1) != data[1]
    )


def test_a_train_state_of_a_function_or_of_an_nnx_module(data):
    weights = {"w": np.float32([-1, 1, 0, 0, 0, 0])}
    state = TrainState.create(apply_fn=lambda params, x: x @ params["w"], params=weights, tx=ADAM)
    assert nv.error_rate(state, nv.Prior.declared(state).mean, data) == np.mean(
        (data[0] @ weights["w"] > 0) != data[1]
    )
    graph, params = nnx.split(module := nnx.Linear(6, 2, rngs=nnx.Rngs(0)))
    state = nnx.TrainState.create(graph, params=params, tx=ADAM)
    assert nv.error_rate(state, nv.Prior.declared(state).mean, data) == nv.error_rate(module, module, data)


def test_a_bad_example_is_blamed_on_its_row(data):
    def model(params, tokens):
        return jax.numpy.take(params[0], tokens).sum(axis=1)

    tokens = np.column_stack([data[1], data[1]])
    tokens[321, 1] = 5
    prior = nv.Prior.declared([np.ones(5)])
    with pytest.raises(nv.InputError, match="Row 321 gives") as raised:
        nv.train(model, prior, (tokens, data[1]), key=KEY, epochs=2)
    assert "learning rate" not in str(raised.value)
