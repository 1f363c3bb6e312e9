"""A part of the package imports only from parts before it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import probjax as pj

ROOT = Path(pj.__file__).parent
ORDER = [
    *("_checks", "_pytree", "constraints", "special", "samplers", "bijectors"),
    *("_jaxpr", "distributions", "_targets", "moments", "posteriors"),
    *("symbolic", "cost", "losses", "likelihoods"),
    *("_devices", "nn", "data", "_storage", "prediction", "training", "inference"),
    *("metrics", "plot", "testing"),
]
USE_FLAX = {"nn", "_storage", "prediction", "training", "inference", "testing"}
PEERS = {"numpyro", "distrax", "tensorflow_probability", "torch", "scipy", "mpmath", "sklearn"}


def imported_names(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            module = ".".join([*parents, *filter(None, [node.module])])
            yield from (f"{module}.{alias.name}" for alias in node.names)


def violations(path, source):
    part = path.parts[0].removesuffix(".py")
    for name in imported_names(source, ("probjax", *path.parent.parts)):
        top, second, *_ = [*name.split("."), ""]
        if top == "probjax":
            if second not in ORDER[: ORDER.index(part) + 1]:
                yield name
        elif (top == "flax" and part not in USE_FLAX) or top in PEERS or second == "_src":
            yield name


def test_imports_follow_the_layer_order():
    files = [path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py"]
    found = {str(p): list(violations(p.relative_to(ROOT), p.read_text("utf-8"))) for p in files}
    assert len(found) > 20
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("distributions/_x.py", "from probjax.nn import add_loss"),
        ("distributions/_x.py", "def f():\n    from .. import training"),
        ("losses.py", "from probjax import likelihoods"),
        ("special/_x.py", "import probjax"),
        ("data/_x.py", "from flax import nnx"),
        ("nn/_x.py", "from jax._src import core"),
        ("special/_x.py", "import scipy.special"),
    ],
)
def test_the_check_sees_violations(path, source):
    assert list(violations(Path(path), source))


def test_importing_loads_jax_alone():
    code = "import sys, probjax; print(*{'flax', 'optax', 'orbax', 'tqdm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
