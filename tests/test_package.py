"""The package installs outside the checkout, and runs the main job from there."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    shutil.copytree(ROOT / "probjax", folder / "probjax")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *arguments)
    return f"git+{folder.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_installs_and_runs_the_demo(package, tmp_path):
    pytest.importorskip("uv", reason="the development dependencies are not installed")
    site = tmp_path / "site"
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache"]
    run(*install, *offline, "--target", site, package(tmp_path / "source"))
    assert (site / "probjax/py.typed").exists()

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import probjax; print(probjax)", **options)
    output = run(sys.executable, shutil.copy(ROOT / "examples/classify.py", tmp_path), **options)
    figures = dict(re.findall(r"^(.+?) +([\d.]+)$", output, re.M))
    assert float(figures["accuracy"]) > 0.93
    assert float(figures["NLL"]) < 0.3
    assert float(figures["calibration error"]) < 0.15
    assert (tmp_path / "classify.png").read_bytes().startswith(b"\x89PNG")


def test_the_lock_file_names_no_registry():
    assert not re.search("://|--(extra-)?index", (ROOT / "requirements.lock").read_text())
