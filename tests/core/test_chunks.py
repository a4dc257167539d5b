"""The shapes of the trials' chunks."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.core.chunks import chunk_shape
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.sampler import Sampler

DATA = np.zeros((20, 3, 2), np.float32), np.arange(20) % 2


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.SimpleCell(2))(x)[:, -1]


@pytest.mark.parametrize(("rows", "passes"), [(20, 8), (10**7, 1)])
def test_a_recurrent_network_makes_several_passes_at_once_only_over_few_rows(rows, passes):
    prior = nv.Prior.at_init(Recurrent(), jax.random.key(0), input_shape=(3, 2))
    objective = nv.objective(Recurrent(), prior, DATA)
    posterior = objective.posterior(*objective.init())
    network, _ = trace_on(Recurrent(), prior.mean, DATA)
    sampler = Sampler.of("auto", network, prior)
    assert chunk_shape(sampler, posterior, 8, "cpu", rows).passes == passes
