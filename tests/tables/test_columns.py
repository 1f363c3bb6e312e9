"""Tables as users hold them: what the network is given, and what is refused."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from probjax.sklearn import BayesianClassifier, BayesianRegressor
from probjax.sklearn._network import initial_parameters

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


class Sum(BayesianRegressor):
    """In place of a posterior, a network whose mean is about the sum of its inputs."""

    def _sample(self, x, *_):
        self._gain = np.ones(1, np.float32)
        w = initial_parameters(x.shape[1], 1, 2, RNG)
        w["first"][:], w["second"][:], w["last"][:] = 1, [1, 0], [[1, 0], [0, -9]]
        w["first"][:, -1] = 9  # Where the activation is straight.
        self.draws_ = {name: np.stack([array] * 8) for name, array in w.items()}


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
        np.ma.masked_array(TABLE.fillna({"size": -999}), TABLE.isna()),
    ],
)
def test_other_types_and_units_give_the_same_inputs(table):
    assert_allclose(given(table), given(), atol=1e-6)


def test_arrow_columns_give_the_same_inputs():
    arrow = pytest.importorskip("pyarrow")
    codes = pd.ArrowDtype(arrow.dictionary(arrow.int8(), arrow.string()))
    columns = TABLE.convert_dtypes(dtype_backend="pyarrow")
    for table in columns, columns.astype({"kind": codes}), arrow.table(TABLE.to_dict("series")):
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


@pytest.mark.parametrize("later", [3.0, "text"])
@pytest.mark.parametrize("dtype", [float, object, "category"])
def test_a_column_that_was_empty_in_fit_is_ignored(dtype, later):
    table = TABLE.assign(note=pd.Series(np.nan, TABLE.index).astype(dtype))
    model = Sum().fit(table, Y)
    assert_array_equal(model.predict(table.assign(note=later), True), model.predict(table, True))


def test_a_number_that_was_never_missing_in_fit_widens_its_own_row():
    x = np.random.default_rng(0).normal(size=(500, 6))
    model = Sum().fit(x, x.sum(1))
    mean, stddev = model.predict(x, return_std=True)
    x[1:, 0] = np.nan
    guess, doubt = model.predict(x, return_std=True)
    assert doubt[0] == stddev[0]
    assert_allclose(doubt[1:] / np.std(guess - mean), 1.5, atol=0.5)


def test_columns_that_are_not_named_by_strings_are_checked_too():
    table = TABLE.set_axis(range(3), axis=1)
    model = Sum().fit(table, Y)
    assert_array_equal(model.predict(table.to_numpy()), model.predict(table))
    with pytest.raises(ValueError, match=r"same order, \[0, 1, 2\], got \[2, 1, 0\]"):
        model.predict(table[[2, 1, 0]])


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
        (BayesianRegressor, np.ma.masked_array(Y, Y.index == 104), "missing.*row 4"),
        (BayesianClassifier, pd.cut(Y, 3), r"\(column 'price'\) .*Interval.*astype\(str\)"),
        (BayesianClassifier, TABLE["kind"], r"\(column 'kind'\) must have no missing"),
        (BayesianClassifier, ["a", "b", np.nan] * 10, "missing.*row 2"),
        (BayesianClassifier, ["a", 1] * 15, "labels of one type"),
        (BayesianClassifier, ["a"] * 30, "one class: 'a'"),
    ],
)
def test_a_bad_target_is_named(estimator, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        estimator().fit(TABLE, y)
