"""Dependent arrays are found, and independent ones pass."""

import numpy as np
import pytest
from scipy import sparse
from scipy.signal import lfilter
from scipy.spatial.distance import cdist

import nonvacuous as nv
from nonvacuous.checks.independence import Sign, refuse_dependence, signs_of_dependence
from nonvacuous.checks.neighbours import Labels, errors_within
from nonvacuous.inputs.examples import Examples, checked_data

N = 600


def seen(x, y, groups=None, by_class=False):
    classifies = y.dtype.kind != "f"
    examples = Examples(checked_data((x, y))[0], np.int32(y) if classifies else y)
    risk = nv.risks.balanced_error() if by_class else nv.risks.error()
    signs = signs_of_dependence(examples, groups, risk if classifies else nv.risks.absolute(1))
    return " ".join(sign.seen for sign in signs)


def coins(rng, n=N):
    return rng.random(n) < 0.5


def one_hot(rng, levels, n=N):
    return np.hstack([np.eye(each)[rng.integers(each, size=n)] for each in levels])


def by_first_column(x):
    return x, x[:, 0] > x[:, 0].mean()


def by_parity(x):
    return x, x.sum(axis=1) % 2 == 1


def correlated(rng, sort_by, quantity=False):
    x = 2 * rng.normal(size=(N, 1)) + rng.normal(size=(N, 5))
    x[:, 4] = x[:, 4] > 0
    y = x[:, 0] + x[:, 1] + rng.normal(size=N)
    y = y if quantity else y > 0
    order = np.lexsort([y if key == "y" else x[:, key] for key in reversed(sort_by)])
    return x[order], y[order]


def tight_classes(rng):
    y = np.arange(N) // 10
    return rng.normal(size=(60, 8))[y] + 0.05 * rng.normal(size=(N, 8)), y


def sentences(rng, n=N):
    return rng.zipf(1.2, (n, 30)) % 30_000 * (np.arange(30) < rng.integers(8, 31, (n, 1)))


def images(rng, n=N):
    return np.pad(rng.random((n, 8, 8)), ((0, 0), (6, 6), (6, 6)))


def with_readings(rng, x, count=3):
    return np.hstack([x, rng.normal(size=(len(x), count))])


def by_town(rng, levels):
    x = one_hot(rng, levels)
    return with_readings(rng, x), x[:, : levels[0]].argmax(axis=1) % 2 == 1


def few_clusters(rng):
    kind = rng.integers(4, size=5000)
    return rng.normal(size=(4, 10))[kind] + 0.01 * rng.normal(size=(5000, 10)), kind % 2


def sorted_incomes(rng, spread):
    return by_first_column(with_readings(rng, np.sort(rng.lognormal(spread, 0.5, N)).round()[:, None]))


INDEPENDENT = {
    "a category that decides, and readings": lambda rng: by_town(rng, [40]),
    "two categories and readings": lambda rng: by_town(rng, [25, 4]),
    "answers and readings": lambda rng: by_first_column(with_readings(rng, rng.integers(2, size=(N, 40)))),
    "two tight clusters in each class": few_clusters,
    "sorted by whole numbers that seldom repeat": lambda rng: sorted_incomes(rng, 8),
    "sorted by whole numbers that never repeat": lambda rng: sorted_incomes(rng, 15),
    "a row number that tells nothing": lambda rng: (with_readings(rng, np.arange(N)[:, None]), coins(rng)),
    "one column": lambda rng: by_first_column(rng.normal(size=(N, 1))),
    "few rows": lambda rng: by_first_column(rng.normal(size=(40, 5))),
    "many columns": lambda rng: by_first_column(rng.normal(size=(N, 300))),
    "heavy tails": lambda rng: by_first_column(rng.standard_cauchy((N, 4))),
    "rounded": lambda rng: by_first_column(rng.normal(size=(N, 3)).round(1)),
    "mostly zeros": lambda rng: by_first_column(rng.normal(size=(N, 5)) * (rng.random((N, 5)) < 0.3)),
    "powers of one quantity": lambda rng: by_first_column(rng.normal(size=(N, 1)) ** [1, 2, 3]),
    "a rounded column and its square": lambda rng: by_first_column(
        np.hstack([rng.normal(size=(N, 1)).round(1) ** [1, 2], rng.integers(5, size=(N, 2))])
    ),
    "one bit": lambda rng: by_first_column(rng.choice([-1.0, 1.0], (N, 1))),
    "few bits": lambda rng: by_parity(rng.integers(2, size=(N, 4))),
    "many bits": lambda rng: by_parity(rng.integers(2, size=(N, 12))),
    "rare bits": lambda rng: by_parity(rng.random((N, 10)) < 0.1),
    "votes by party": lambda rng: by_first_column((rng.random((N, 16)) < 0.15) ^ (rng.random((N, 1)) < 0.5)),
    "one category": lambda rng: (one_hot(rng, [50]), coins(rng)),
    "several categories": lambda rng: by_first_column(one_hot(rng, [3, 7, 4, 2])),
    "sparse": lambda rng: (
        sparse.random_array((N, 300), density=0.005, format="csr", rng=rng) > 0,
        coins(rng),
    ),
    "constant": lambda rng: (np.ones((N, 3)), coins(rng)),
    "extreme": lambda rng: by_first_column(rng.normal(size=(N, 3)) * [1e-40, 1, 1e37]),
    "many tight classes": tight_classes,
    "tokens": lambda rng: (sentences(rng), coins(rng)),
    "images": lambda rng: (images(rng), coins(rng)),
    "sorted by the label": lambda rng: correlated(rng, ["y"]),
    "sorted by a column": lambda rng: correlated(rng, [0]),
    "sorted by the label and a column": lambda rng: correlated(rng, ["y", 0]),
    "sorted by a flag and a column": lambda rng: correlated(rng, [4, 1]),
    "a quantity": lambda rng: (rng.normal(size=(N, 4)), rng.normal(size=(N, 2))),
    "sorted by a quantity": lambda rng: correlated(rng, ["y"], quantity=True),
    "a quantity, sorted by a column": lambda rng: correlated(rng, [0], quantity=True),
}


@pytest.mark.parametrize("draw", INDEPENDENT.values(), ids=INDEPENDENT)
def test_independent_rows_pass_under_every_seed(draw):
    assert [seen(*draw(np.random.default_rng(seed))) for seed in range(4)] == [""] * 4


def subjects(rng, each, noise=0, copies=6, shuffled=True):
    """Rows of subjects with the features `each` and coin-toss labels, and each row's subject."""
    who = np.arange(len(each), dtype=np.int32).repeat(copies)
    who = rng.permutation(who) if shuffled else who
    x = each[who] + noise * rng.normal(size=each[who].shape) if noise else each[who]
    return x, coins(rng, len(each))[who], who


def reworded(rng):
    x, y, who = subjects(rng, sentences(rng, 100))
    return np.where((rng.random(x.shape) < 0.03) & (x > 0), rng.integers(30_000, size=x.shape), x), y, who


def in_a_pytree(rng):
    x, y, who = subjects(rng, rng.normal(size=(100, 10)), 0.05)
    return {"near": x[:, :4] * 1000, "far": x[:, 4:].reshape(N, 2, 3)}, y, who


def fixed_answers(rng, readings, answers=40, count=100, copies=8):
    x, y, who = subjects(rng, rng.integers(2, size=(count, answers)), copies=copies)
    return with_readings(rng, x, readings), y, who


def augmented(rng, count, copies, noise=0.01):
    return subjects(rng, rng.normal(size=(count, 43)), noise, copies)


DEPENDENT = {
    "fixed answers and two readings": (lambda rng: fixed_answers(rng, 2), "near copies"),
    "fixed answers and three readings": (lambda rng: fixed_answers(rng, 3), "near copies"),
    "fewer fixed answers than readings": (lambda rng: fixed_answers(rng, 30, answers=20), "near copies"),
    "fixed answers at many visits": (lambda rng: fixed_answers(rng, 3, count=60, copies=160), "near copies"),
    "more copies than neighbours": (lambda rng: augmented(rng, 60, 160), "near copies"),
    "many loose copies": (lambda rng: augmented(rng, 200, 200, 0.3), "near copies"),
    "few originals": (lambda rng: augmented(rng, 15, 40), "near copies"),
    "few originals and many copies": (lambda rng: augmented(rng, 15, 2000), "near copies"),
    "copies": (lambda rng: subjects(rng, rng.normal(size=(100, 2))), "500 of the 600 rows repeat"),
    "copied answers": (lambda rng: subjects(rng, rng.integers(2, size=(100, 12))), "rows repeat"),
    "copied tokens": (lambda rng: subjects(rng, sentences(rng, 100)), "500 of the 600 rows repeat"),
    "jittered pairs": (lambda rng: subjects(rng, rng.normal(size=(300, 10)), 0.01, 2), "near copies"),
    "loose visits": (lambda rng: subjects(rng, rng.normal(size=(100, 10)), 0.3), "near copies"),
    "noisy images": (lambda rng: subjects(rng, images(rng, 100), 0.02), "near copies"),
    "reworded sentences": (reworded, "near copies"),
    "a pytree": (in_a_pytree, "near copies"),
    "visits in a row": (
        lambda rng: subjects(rng, rng.normal(size=(100, 10)), 0.8, shuffled=False),
        "Neighbouring rows",
    ),
}


@pytest.mark.parametrize(("draw", "words"), DEPENDENT.values(), ids=DEPENDENT)
def test_dependent_rows_are_found_unless_a_group_holds_them(draw, words):
    for seed in range(2):
        x, y, who = draw(np.random.default_rng(seed))
        assert words in seen(x, y)
        assert seen(x, y, who) == ""


@pytest.mark.parametrize(
    ("noise", "words"),
    [(0, "in another group"), (0.01, "groups have near copies"), (0.8, "Neighbouring groups")],
)
def test_groups_that_split_a_subject_are_found(noise, words):
    rng = np.random.default_rng(0)
    x, y, _ = subjects(rng, rng.normal(size=(100, 10)), noise, copies=12, shuffled=False)
    assert words in seen(x, y, np.arange(1200, dtype=np.int32) // 2)


@pytest.mark.parametrize("label", [lambda z: z, lambda z: z > np.median(z), lambda z: np.arange(N) > N / 2])
def test_a_time_series_is_found_whatever_its_label(label):
    series = lfilter([1], [1, -0.97], np.random.default_rng(0).normal(size=(N, 11)), axis=0)
    assert "Neighbouring rows" in seen(series[:, :10], label(series[:, 10]))


SERIALS = {
    "even": lambda rng: np.arange(N),
    "with gaps": lambda rng: rng.integers(1, 200, N).cumsum(),
    "with rows deleted": lambda rng: np.sort(rng.choice(N * 5 // 4, N, replace=False)),
    "in two ranges": lambda rng: np.arange(N) + 100_000 * (np.arange(N) > 250),
    "scaled and falling": lambda rng: np.linspace(1.7, -1.7, N),
}


@pytest.mark.parametrize("serial", SERIALS.values(), ids=SERIALS)
def test_a_serial_number_that_tells_the_label_is_found(serial):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = np.column_stack([rng.normal(size=(N, 5)), serial(rng)])
        assert "Feature 5 (counting from 0) numbers the rows" in seen(x, np.arange(N) >= 200)
        assert seen(x[:, :5], np.arange(N) >= 200) == ""


def test_a_serial_number_is_found_after_shuffling_among_groups_and_for_a_quantity():
    rng = np.random.default_rng(0)
    number = rng.permutation(5000)
    x = with_readings(rng, number[:, None])
    assert "numbers the rows" in seen(x, number < 50)
    assert "numbers the rows" in seen(x, np.sort(rng.normal(size=5000))[number])
    who = np.int32(number // 10)
    assert "numbers the groups" in seen(with_readings(rng, who[:, None]), who < 200, who)


def test_an_indexed_dataset_is_checked_as_its_arrays_are():
    rng = np.random.default_rng(0)
    x, y, _ = subjects(rng, rng.normal(size=(100, 10)), 0.01)
    examples = Examples(*checked_data(list(zip(x, np.int32(y), strict=True))))
    (sign,) = signs_of_dependence(examples, None, nv.risks.error())
    assert sign.seen == seen(x, y)


def test_a_sample_of_many_rows_keeps_relatives_together():
    rng = np.random.default_rng(0)
    x, y, _ = subjects(rng, rng.normal(size=(80_000, 20)), 0.6, copies=3, shuffled=False)
    assert "Neighbouring rows" in seen(x, y)


@pytest.mark.parametrize(("noise", "words"), [(0, "39 of the 4,039 rows repeat"), (0.001, "near copies")])
def test_a_few_copies_are_many_for_a_rare_class(noise, words):
    rng = np.random.default_rng(0)
    rows = np.append(np.arange(4000), np.tile(np.arange(13), 3))
    x = rng.normal(size=(4000, 6))[rows] + noise * rng.normal(size=(len(rows), 6))
    order = rng.permutation(len(rows))
    assert seen(x[order], rows[order] < 13) == ""
    assert words in seen(x[order], rows[order] < 13, by_class=True)


@pytest.mark.parametrize("common", [[600], [400, 400, 400], [4000, 600]])
def test_very_common_rows_hide_no_copies_of_the_others(common):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300 + len(common), 8))
    rows = rng.permutation(np.repeat(np.arange(len(x)), [4] * 300 + common))
    assert f"{len(rows) - len(x):,} of the {len(rows):,} rows repeat" in seen(*by_first_column(x[rows]))


def test_the_error_without_relatives_is_that_of_a_brute_force_search():
    rng = np.random.default_rng(0)
    x, y, who = subjects(rng, rng.normal(size=(100, 10)), 0.5)
    distances = cdist(x, x, "seuclidean")
    with_them = y[np.where(np.eye(N), np.inf, distances).argmin(axis=1)] != y
    without = y[np.where(who == who[:, None], np.inf, distances).argmin(axis=1)] != y
    labels = Labels.of(y, classifies=True, by_class=False)
    errors = errors_within(np.float32(x), labels, np.arange(N), who, slice(0))
    assert errors.without_relatives == pytest.approx(without.mean(), abs=0.03)
    assert errors.without_strangers == pytest.approx(with_them.mean(), abs=0.015)


def test_the_refusal_says_what_to_type():
    refuse_dependence([])
    with pytest.raises(nv.InputError, match=r"Seen\. .*--group NAME .*--independent"):
        refuse_dependence([Sign("Seen.")])
    with pytest.raises(nv.InputError, match=r"Seen\. Leave it out\. If you know"):
        refuse_dependence([Sign("Seen.", advice="Leave it out.")])
    with pytest.raises(nv.InputError, match="--group 'Patient No' "):
        refuse_dependence([Sign("Seen.", "Patient No")])
