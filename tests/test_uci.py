"""The regression benchmarks' splits and units."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_splits_are_the_literatures_and_validation_sees_no_test_row(load):
    table, rng, splits = np.arange(55), np.random.RandomState(1), load("uci_splits").splits
    for (seen, test), (rest, validation) in zip(
        splits(table, 20), splits(table, 20, True), strict=True
    ):
        assert len(seen) == 50
        assert_array_equal(np.r_[seen, test], rng.choice(range(55), 55, replace=False))
        assert_array_equal(np.r_[validation, rest], seen)


def test_shifts_hold_out_the_top_fifth_and_the_middle_third_of_each_input(load):
    table = np.c_[np.arange(30), -np.arange(30), np.zeros(30)]
    held_out = [sorted(rows[:, 0]) for _, rows in load("uci_splits").shifts(table)]
    assert held_out == [list(range(*ends)) for ends in [(24, 30), (10, 20), (0, 6), (10, 20)]]


@pytest.mark.slow
def test_reaches_the_noise_of_a_linear_table_in_its_own_units(load, tmp_path, monkeypatch, capsys):
    x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    np.savetxt(tmp_path / "table", np.c_[1e4 + x, 0 * x + 0.1, 1e6 + 300 * x + 100 * noise])
    options = ["--splits", "2", "--steps", "300"]
    monkeypatch.setattr(sys, "argv", ["uci.py", str(tmp_path / "table"), *options])
    load("uci").main()
    figures = json.loads(capsys.readouterr().out.splitlines()[-1])
    best = -np.log(100) - np.log(2 * np.pi * np.e) / 2
    assert_allclose(figures["log_likelihood"], best, atol=0.14)  # 4 standard errors.
    assert_allclose(figures["rmse"], 100, rtol=0.14)
