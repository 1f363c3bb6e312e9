import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_it_finds_the_noise_scales_and_covers_the_future(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[1] / "examples/time_series.py"))
    *scales, inside = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert scales == pytest.approx([0.2, 0.5], abs=0.1)  # About three standard errors.
    assert inside > 0.8
    assert Path("time_series.png").read_bytes().startswith(b"\x89PNG")
