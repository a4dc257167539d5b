"""A convolution by patches, against JAX's own."""

import functools

import jax
import numpy as np
import pytest

from nonvacuous.core.convolutions import drawn_convolutions, trained_convolutions


def replaced(x, kernel, free=(1,), **options):
    convolve = functools.partial(jax.lax.conv_general_dilated, **options)
    jaxpr = jax.make_jaxpr(convolve)(x, kernel).jaxpr
    return convolve, drawn_convolutions(jaxpr, {jaxpr.invars[position] for position in free})


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.versions
def test_any_layout_stride_padding_and_dilation_gives_the_same_sums(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    layouts = [rng.permutation(rank + 2) for _ in range(3)]
    # Whole numbers, so that no order of adding rounds.
    x, kernel = (
        np.float32(rng.integers(-9, 9, shape)).transpose(np.argsort(layout))
        for shape, layout in zip(
            [(2, 3, *rng.integers(7, 10, rank)), (6, 3, *rng.integers(1, 4, rank))], layouts, strict=False
        )
    )
    strides, inner, outer = map(tuple, rng.integers(1, 3, (3, rank)).tolist())
    convolve, found = replaced(
        x,
        kernel,
        window_strides=strides,
        padding=list(map(tuple, rng.integers(-1, 3, (rank, 2)).tolist())),
        lhs_dilation=inner,
        rhs_dilation=outer,
        dimension_numbers=jax.lax.ConvDimensionNumbers(*(tuple(each.tolist()) for each in layouts)),
    )
    np.testing.assert_array_equal(jax.jit(found[0])(x, kernel), convolve(x, kernel), strict=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "count"),
    [
        ((2, 4, 3), np.float32, {}, 1),
        ((2, 4, 3), np.float32, {"free": (0,)}, 0),
        ((2, 2, 3), np.float32, {"feature_group_count": 2}, 0),
        ((2, 4, 3), np.float16, {}, 0),
        ((2, 4, 9), np.float32, {}, 0),
    ],
    ids=["plain", "a fixed kernel", "groups", "16 bits", "large patches"],
)
def test_the_others_are_left_to_jax(shape, dtype, options, count):
    x, kernel = np.ones((1, 4, 10), dtype), np.ones(shape, dtype)
    assert len(replaced(x, kernel, window_strides=(1,), padding="SAME", **options)[1]) == count


def two_layers(x, first, second, groups=1):
    hidden = jax.lax.conv_general_dilated(x, first, (2, 1), "SAME")
    return jax.lax.conv_general_dilated(hidden, second, (1, 1), "VALID", feature_group_count=groups)


@pytest.mark.versions
def test_training_gets_the_same_gradients():
    rng = np.random.default_rng(0)
    shapes = [(2, 3, 9, 8), (4, 3, 3, 2), (6, 4, 2, 3)]
    operands = [np.float32(rng.integers(-3, 3, shape)) for shape in shapes]
    jaxpr = jax.make_jaxpr(two_layers)(*operands).jaxpr
    inner, outer = trained_convolutions(jaxpr, set(jaxpr.invars)).values()
    ours = jax.grad(lambda x, first, second: (outer(inner(x, first), second) ** 2).sum(), (0, 1, 2))
    theirs = jax.grad(lambda *each: (two_layers(*each) ** 2).sum(), (0, 1, 2))
    for found, expected in zip(jax.jit(ours)(*operands), theirs(*operands), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("side", "groups"), [(9, 2), (300, 1)], ids=["one is grouped", "large patches"])
def test_training_replaces_all_or_none(side, groups):
    shapes = [(1, 3, side, side), (4, 3, 3, 2), (6, 4 // groups, 2, 3)]
    operands = [np.ones(shape, np.float32) for shape in shapes]
    jaxpr = jax.make_jaxpr(functools.partial(two_layers, groups=groups))(*operands).jaxpr
    assert drawn_convolutions(jaxpr, set(jaxpr.invars))
    assert not trained_convolutions(jaxpr, set(jaxpr.invars))
