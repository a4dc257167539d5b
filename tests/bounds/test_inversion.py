import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nonvacuous as nv
from nonvacuous.bounds.inversion import kl_inverse_on_host
from tests.support import true_kl_inverse

pytestmark = pytest.mark.usefixtures("optimised")

HARD = [(1, 0.1), (0.999995, 0.1), (0, 0.1), (0.5, 0.5), (0.03, 0.1), (0.01, 2.1), (0, 0), (1, 0), (0.3, 0)]
HARD += [(0.5, 1e-12), (1e-30, 1e-30), (0, 1e-40), (0.2, 1e4), (1 - 2**-24, 1e-9), (0.5, np.inf)]


def arguments(width):
    tiny = st.floats(-40, 0).map(lambda power: 10.0**power)
    rates = st.one_of(st.floats(0, 1, width=width), tiny, tiny.map(lambda gap: 1 - gap))
    return rates, st.one_of(st.floats(0, 30, width=width), st.floats(min_value=0, width=width), tiny)


def assert_just_above(result, q, c, tolerance):
    assert 0 <= mpmath.mpf(float(result)) - true_kl_inverse(float(q), float(c)) <= tolerance


def check_float32(q, c):
    with np.errstate(all="ignore"):
        q, c = np.float32(q), np.float32(c)
    result = nv.kl_inverse(q, c)
    assert result.dtype == np.float32
    assert_just_above(result, q, c, 1e-5)


def check_float64(q, c):
    with jax.enable_x64(True):
        assert_just_above(nv.kl_inverse(np.float64(q), np.float64(c)), q, c, 1e-12)
    assert_just_above(kl_inverse_on_host(q, c), q, c, 1e-12)


@settings(max_examples=150)
@given(*arguments(32))
def test_float32_is_just_above_mpmath(q, c):
    check_float32(q, c)


@settings(max_examples=100)
@given(*arguments(64))
def test_float64_is_just_above_mpmath(q, c):
    check_float64(q, c)


@pytest.mark.parametrize(("q", "c"), HARD)
def test_edges(q, c):
    check_float32(q, c)
    check_float64(q, c)
    assert np.isfinite(jax.grad(nv.kl_inverse, (0, 1))(float(q), float(c))).all()


def test_the_reference_matches_a_closed_form():
    assert float(true_kl_inverse(0, 0.1)) == pytest.approx(-np.expm1(-0.1), rel=1e-15)
    assert float(true_kl_inverse(0.5, 0.5)) == pytest.approx((1 + np.sqrt(-np.expm1(-1))) / 2, rel=1e-15)


@pytest.mark.parametrize(("q", "c"), [(0.1, np.nan), (np.nan, 0.1), (-0.1, 0.1), (1.1, 0.1), (0.1, -1.0)])
def test_bad_arguments_give_nan(q, c):
    assert np.isnan(jax.jit(nv.kl_inverse)(q, c))
    assert np.isnan(kl_inverse_on_host(q, c))


def test_it_broadcasts_and_maps():
    q, c = jnp.array([[0.0], [0.1], [0.4]]), jnp.array([0.01, 0.2])
    table = nv.kl_inverse(q, c)
    assert table.shape == (3, 2)
    np.testing.assert_allclose(jax.vmap(nv.kl_inverse, (0, None))(q[:, 0], c), table, rtol=1e-6)
    np.testing.assert_allclose(nv.kl_inverse(0, 1), -np.expm1(-1), rtol=1e-5)


@pytest.mark.parametrize(("q", "c"), [(0.03, 0.05), (0.4, 0.001), (0.001, 1.0), (0.8, 0.2)])
def test_the_gradient_matches_finite_differences(q, c):
    h = 1e-9
    by_q = (true_kl_inverse(q + h, c) - true_kl_inverse(q - h, c)) / (2 * h)
    by_c = (true_kl_inverse(q, c + h) - true_kl_inverse(q, c - h)) / (2 * h)
    np.testing.assert_allclose(jax.grad(nv.kl_inverse, (0, 1))(q, c), [float(by_q), float(by_c)], rtol=2e-3)
