"""A convolution by patches, against JAX's own."""

import functools

import jax
import numpy as np
import pytest

from nonvacuous.core.convolutions import drawn_convolutions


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
