"""Labels in any spelling give the same classes, and bad labels or features are named."""

import jax
import numpy as np
import pytest

import nonvacuous as nv
from tests.support import SMALL

TWO = np.array([0, 1, 1, 0, 1])
FOUR = np.array([3, 0, 2, 2, 1])


def error_rate(logits, labels):
    """The error of a model whose logits are its features."""
    return nv.error_rate(lambda params, x: x * params, np.ones(1), (logits, labels))


@pytest.mark.parametrize("labels", [TWO[:, None], TWO > 0, 1.0 * TWO, 2 * TWO - 1, np.eye(2)[TWO]])
def test_every_spelling_of_two_classes_is_read(labels):
    assert error_rate(2.0 * TWO[:, None] - 1, labels) == 0


@pytest.mark.parametrize("labels", [FOUR.tolist(), FOUR[:, None], 1.0 * FOUR, np.eye(4, dtype=bool)[FOUR]])
def test_every_spelling_of_several_classes_is_read(labels):
    assert error_rate(np.eye(4)[FOUR], labels) == 0


@pytest.mark.parametrize(
    ("labels", "outputs", "message"),
    [
        ([0, 1, 4], 4, "row 2 is 4"),
        ([0, -1, 4], 4, "row 1 is -1"),
        ([0, 0.5, 1], 4, "row 1 is 0.5"),
        ([0, 1, np.nan], 1, "row 2 is nan"),
        ([0, 1, -1], 1, "row 2 is -1"),
        ([1, 2, 1], 1, "row 1 is 2"),
        ([[1, 0], [1, 1], [0, 1]], 2, "row 1"),
        ([0, 1], 1, r"3 rows.*\(2,\)"),
        (np.zeros((3, 5)), 4, r"\(3, 5\)"),
        (["a", "b", "a"], 1, "real numbers"),
    ],
)
def test_bad_labels_are_named(labels, outputs, message):
    with pytest.raises(nv.InputError, match=message):
        error_rate(np.ones((3, outputs)), labels)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[0, 1], [2, np.nan], [np.nan, 0]], "Row 1 .* nan"),
        ([[0, 1], [2, 3], [-np.inf, 0]], "Row 2 .* -inf"),
        ([[1e300, 0]], "Row 0"),
        ([[0], [2**40]], "Row 1"),
        (np.zeros((0, 4)), "no examples"),
        ([[1, 2], [3]], "do not form an array"),
        (np.ma.masked_equal([[1, 2]], 2), "masked"),
        (np.ones((2, 2), complex), "real numbers"),
    ],
)
def test_bad_features_are_named(x, message):
    with pytest.raises(nv.InputError, match=message):
        error_rate(x, np.zeros(len(x)))


def test_a_bad_row_is_counted_from_the_start_of_a_long_array():
    x = np.zeros((5000, 1000), np.float32)
    x[4999, 3] = np.inf
    with pytest.raises(nv.InputError, match="Row 4999 "):
        error_rate(x, np.zeros(5000))


@pytest.mark.parametrize(
    ("clean", "outputs", "spellings"),
    [
        (TWO, 1, [TWO[:, None], TWO > 0, 2 * TWO - 1, np.eye(2)[TWO]]),
        (FOUR, 4, [1.0 * FOUR, np.eye(4)[FOUR]]),
    ],
)
def test_a_batchs_labels_are_read_alike_in_compiled_code(clean, outputs, spellings):
    for labels in spellings:
        np.testing.assert_array_equal(nv.risks.error().batch_targets(labels, 5, outputs), clean)


def test_a_batch_with_too_few_labels_is_not_broadcast(prior, data):
    objective = nv.objective(SMALL, prior, data)
    with pytest.raises(nv.InputError, match="5 rows"):
        jax.eval_shape(objective, *objective.init(), (data[0][:5], np.array([1])), jax.random.key(0))
