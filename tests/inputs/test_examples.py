import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.inputs.examples import checked_features, checked_labels, class_indices

TWO, FOUR = np.array([0, 1, 1, 0, 1]), np.array([3, 0, 2, 2, 1])
SPELLINGS = [
    *((labels, 1, TWO) for labels in (TWO, TWO[:, None], TWO > 0, 1.0 * TWO, 2 * TWO - 1, np.eye(2)[TWO])),
    *(
        (labels, 4, FOUR)
        for labels in (FOUR.tolist(), FOUR[:, None], 1.0 * FOUR, np.eye(4, dtype=bool)[FOUR])
    ),
]


@pytest.mark.parametrize(("labels", "outputs", "clean"), SPELLINGS)
def test_every_spelling_of_labels_gives_the_same_classes(labels, outputs, clean):
    np.testing.assert_array_equal(checked_labels((None, labels), 5, outputs), clean)
    np.testing.assert_array_equal(class_indices(labels, 5, outputs), clean)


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
        checked_labels((None, labels), 3, outputs)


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
        checked_features((x, None))


def test_a_bad_row_is_counted_from_the_start_of_a_long_array():
    x = np.zeros((5000, 1000), np.float32)
    x[4999, 3] = np.inf
    with pytest.raises(nv.InputError, match="Row 4999 "):
        checked_features((x, None))


def test_a_batch_with_too_few_labels_is_not_broadcast():
    with pytest.raises(nv.InputError, match="5 rows"):
        class_indices(np.array([1]), 5, 1)
