import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose


@pytest.mark.slow
def test_both_samplers_and_both_approximations_fit_the_curve(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "hmc.png"
    monkeypatch.setattr(sys, "argv", ["hmc.py", "--steps", "150", "--output", str(picture)])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/hmc.py"), run_name="__main__")
    rows = (line.split() for line in capsys.readouterr().out.splitlines()[-4:])
    figures = {name: list(map(float, numbers)) for name, *numbers in rows}
    nll, coverage, on_the_data, _, beyond = figures["NUTS"]
    assert -0.6 < nll < -0.3  # The true curve scores -0.48, and a constant 1.1.
    assert coverage > 0.88
    assert beyond > 3 * on_the_data
    assert max(figures["variational"][0], figures["Laplace"][0]) < 0.5
    ratios = np.divide(figures["Laplace"][2:], figures["NUTS"][2:])
    assert (abs(np.log2(ratios)) < 1).all()
    assert_allclose(figures["MCLMC"][2:], figures["NUTS"][2:], rtol=0.4)
    assert picture.read_bytes().startswith(b"\x89PNG")
