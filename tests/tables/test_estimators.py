"""The estimators on tables whose truth is known, and under scikit-learn's own checks."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from probjax.sklearn import BayesianClassifier, BayesianRegressor
from probjax.sklearn._extrapolation import Extrapolation

pytestmark = pytest.mark.slow


def houses(rows, seed):
    """A table, and the mean and the standard deviation of each row's price."""
    rng = np.random.default_rng(seed)
    area, town = rng.uniform(0, 1e-6, rows), rng.choice(["east", "west"], rows)
    has_area = rng.random(rows) < 0.9
    table = pd.DataFrame({"area": np.where(has_area, area, np.nan), "town": town})
    mean = np.where(has_area, np.sin(4e6 * area), -2) + (town == "east")
    return table, 1e5 + 1e3 * mean, np.where(town == "east", 100, 300)


@pytest.fixture(scope="module")
def regressor():
    table, mean, stddev = houses(250, 0)
    y = np.random.default_rng(0).normal(mean, stddev)
    return BayesianRegressor(random_state=0, num_steps=1500).fit(table, y)


def test_the_regressor_finds_the_mean_and_the_noise_in_the_targets_units(regressor):
    table, mean, stddev = houses(200, 1)
    predicted, spread = pickle.loads(pickle.dumps(regressor)).predict(table, return_std=True)
    assert np.sqrt(np.mean(((predicted - mean) / stddev) ** 2)) < 0.4
    assert_allclose(np.median(spread / stddev), 1, atol=0.2)

    d = regressor.predict_distribution(table)
    assert_allclose(d.mean(), predicted, rtol=1e-6)
    assert_allclose(d.stddev(), spread, rtol=1e-3)
    each = stats.t(d.components.df, d.components.loc, d.components.scale)
    for end, level in zip(regressor.predict_interval(table, level=0.8), (0.1, 0.9), strict=True):
        assert_allclose(each.cdf(end[:, None]).mean(1), level, atol=1e-4)


def test_the_regressor_doubts_what_it_has_not_seen(regressor):
    table = pd.DataFrame({"area": [5e-7, 2e-6, 1e100, 5e-7], "town": [*["east"] * 3, "north"]})
    usual, *others = regressor.predict(table, return_std=True)[1]
    assert np.isfinite(others).all()
    assert min(others) > 2 * usual


def test_new_rows_must_have_the_columns_of_fit(regressor):
    table = houses(5, 1)[0]
    for other, message in [
        (table[["town", "area"]], "same order"),
        (table.rename(columns={"town": "city"}), "city"),
        (table.assign(area="big"), "column 'area' of X must hold numbers, .* 'big'"),
        (table.assign(town=3), "column 'town' of X must hold text, .* 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            regressor.predict(other)
    with pytest.raises(ValueError, match="level must be between 0 and 1, got 90"):
        regressor.predict_interval(table, level=90)


def test_twelve_rows_give_a_line_and_not_a_constant():
    x = np.linspace(0, 1, 12)[:, None]
    y = 3 * x[:, 0] + np.random.default_rng(0).normal(0, 0.2, 12)
    mean, stddev = BayesianRegressor(random_state=0, num_steps=1500).fit(x, y).predict(x, True)
    assert_allclose(mean, 3 * x[:, 0], atol=0.4)  # Twice the noise.
    assert (stddev < 0.6).all()


def test_the_classifier_finds_the_probabilities_of_its_labels():
    table, mean, _ = houses(250, 0)
    truth = special.expit((mean - 1e5 - 500) / 500)
    labels = np.where(np.random.default_rng(1).random(250) < truth, "dear", "cheap")
    model = BayesianClassifier(random_state=0, num_steps=1000).fit(table, labels)
    probs = model.predict_proba(table)
    assert list(model.classes_) == ["cheap", "dear"]
    assert np.abs(probs[:, 1] - truth).mean() < 0.1  # Seven parameters on 250 rows: about 0.06.
    assert_array_equal(model.predict(table) == "dear", probs[:, 1] > 0.5)
    assert_allclose(model.predict_distribution(table).probs, probs, atol=1e-6)


def test_cross_validates_in_a_pipeline():
    table, mean, _ = houses(120, 0)
    pipeline = make_pipeline(BayesianRegressor(random_state=0, num_steps=300))
    assert cross_val_score(pipeline, table, mean, cv=2).min() > 0.8


@parametrize_with_checks([BayesianRegressor(num_steps=30), BayesianClassifier(num_steps=30)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_only_a_nonlinear_effect_is_doubted_and_only_away_from_its_values():
    x = np.array([[0, 0], [1, 1], [4, 2]], np.float32)
    extrapolation = Extrapolation(x, slopes=np.array([[1, 3], [-1, 3]], np.float32))
    new = np.array([[1, 9], [3, 9], [-2, 9], [7, 9]], np.float32)
    assert_array_equal(extrapolation.gaps(new), [[0, 0], [1, 0], [2, 0], [3, 0]])
