"""Tables as users hold them: what the network is given, and what is refused."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from probjax.sklearn import BayesianClassifier, BayesianRegressor

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "size": np.where(np.arange(30) % 7, RNG.integers(100, size=30), np.nan),
        "kind": RNG.choice(np.array(["a", "b", None]), 30),
        "flag": RNG.random(30) < 0.5,
    },
    index=np.arange(30) + 100,
)
Y = pd.Series(RNG.normal(size=30), TABLE.index, name="price")


class Recorder(BayesianRegressor):
    """Stops before it samples, with the rows that it would sample from."""

    def _sample(self, x, y, weights, *_):
        raise StopIteration(np.column_stack([x, y, weights]))


def given(table=TABLE, y=Y, **options):
    try:
        Recorder().fit(table, y, **options)
    except StopIteration as stop:
        return stop.value


@pytest.mark.parametrize(
    "table",
    [
        TABLE.convert_dtypes(),
        TABLE.astype(object),
        TABLE.astype({"kind": "category", "flag": int}),
        TABLE.assign(size=TABLE["size"] * 1e200),
        TABLE.assign(size=TABLE["size"] * 1e-200),
        TABLE.assign(size=TABLE["size"] + 1e12),
        TABLE.assign(size=TABLE["size"].map(Decimal, na_action="ignore")),
        TABLE.set_axis([7, 3, 5], axis=1),
        TABLE.to_numpy(),
        TABLE.to_numpy().tolist(),
    ],
)
def test_other_types_and_units_give_the_same_inputs(table):
    assert_allclose(given(table), given(), atol=1e-6)


@pytest.mark.parametrize("y", [Y * 1e200, Y * 1e-200, Y + 1e6, Y.astype("Float64"), list(Y)])
def test_other_units_give_the_same_targets(y):
    assert_allclose(given(y=y), given(), atol=1e-6)


def test_weights_are_copies_in_any_order_and_a_weight_of_zero_hides_its_row():
    weights = np.arange(30) % 3
    copies = RNG.permutation(np.repeat(np.arange(30), weights))
    weighted = given(y=Y.where(weights > 0), sample_weight=weights)
    assert_array_equal(weighted, given(TABLE.iloc[copies], Y.iloc[copies]))
    assert_allclose(given(sample_weight=np.full(30, 1 / 30)), given())


def test_ordinary_numbers_are_standardized_and_a_wild_one_flattens_nothing():
    x = np.sort(RNG.normal(size=200))[:, None]
    value, rank, *_, y, _ = given(x, x[:, 0]).T  # The inputs' variances sum to 1.
    assert_allclose([value * 2**0.5, y], stats.zscore(x).T * [[1], [1]], atol=1e-6)
    assert_allclose(rank * 2**0.5, stats.zscore(np.arange(200)), atol=0.1)
    x[-1] = 1e9
    assert (given(x, x[:, 0])[:-1, [0, -2]].std(0) > 0.05).all()  # By the deviation alone, 1e-8.


def test_a_column_of_identifiers_takes_bounded_memory():
    table = pd.DataFrame({"id": [f"row {i}" for i in range(3000)]})
    assert given(table, np.arange(3000)).shape[1] < 140


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (pd.date_range("2020", periods=30), "only strings or only numbers, got datetime"),
        ([datetime.date(2020, 1, 1)] * 30, "got date"),
        ([[1, 2]] * 30, r"\[1, 2\]"),
        ([1.5, "n/a"] * 15, r"such as \[1.5, 'n/a'\]"),
        ([*map(str, range(29)), "?"], r"numbers as text, such as \['0', '1', '\?'\]"),
        ([1, np.inf] * 15, "got inf in row 101"),
        ([1j] * 30, "complex"),
    ],
)
def test_a_column_that_cannot_be_used_is_named(values, message):
    with pytest.raises((TypeError, ValueError), match=f"column 'odd' of X .*{message}"):
        given(TABLE.assign(odd=values))


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (BayesianRegressor, Y.where(Y.index != 104), r"\(column 'price'\) .*missing.*row 104"),
        (BayesianRegressor, Y.astype(object).where(Y.index != 104, "?"), r"got '\?' in row 104"),
        (BayesianRegressor, Y[:29], r"each of the 30 rows of X, got shape \(29,\)"),
        (BayesianClassifier, TABLE["kind"], r"\(column 'kind'\) must have no missing"),
        (BayesianClassifier, ["a", "b", np.nan] * 10, "missing.*row 2"),
        (BayesianClassifier, ["a", 1] * 15, "labels of one type"),
        (BayesianClassifier, ["a"] * 30, "one class: 'a'"),
    ],
)
def test_a_bad_target_is_named(estimator, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        estimator().fit(TABLE, y)
