"""The package's structure: the order of its parts, what they offer, and the size of its folders."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import probjax as pj

ROOT = Path(pj.__file__).parent
ORDER = [
    *("_checks", "_promotion", "_pytree", "_sharing", "_pairing", "_weighting"),
    *("_jaxpr", "special", "constraints", "samplers", "bijectors"),
    *("distributions", "_targets", "_jacobians", "moments", "posteriors"),
    *("symbolic", "cost", "losses", "likelihoods"),
    *("_devices", "nn", "data", "_storage", "prediction", "training", "inference"),
    *("metrics", "conformal", "plot", "testing", "sklearn"),
]
USE_FLAX = {"nn", "_storage", "prediction", "training", "inference", "testing"}
PEERS = {"numpyro", "distrax", "tensorflow_probability", "torch", "scipy", "mpmath", "sklearn"}
NUMPYRO_ADAPTER = Path("distributions/_interop/numpyro_adapter.py")
OF_ONE_KIND = {
    "bijectors",
    "distributions/_continuous",
    "distributions/_multivariate",
}  # A file for each bijector or family.
SOURCES = {
    path.relative_to(ROOT): path.read_text("utf-8")
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def imported_names(path, source):
    """All that a file imports, inside functions too, by its full name."""
    package = ("probjax", *path.parent.parts)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            module = ".".join([*parents, *filter(None, [node.module])])
            yield from (f"{module}.{alias.name}" for alias in node.names)


def violations(path, source):
    part = path.parts[0].removesuffix(".py")
    for name in imported_names(path, source):
        top, second, *rest = name.split(".") if "." in name else (name, "")
        if (top == "numpyro" and path == NUMPYRO_ADAPTER) or top == part == "sklearn":
            continue
        if top == "probjax":
            is_private = len(rest) > 1 or not all(is_offered(second, x) for x in rest)
            if second not in ORDER[: ORDER.index(part) + 1] or (second != part and is_private):
                yield name
        elif (top == "flax" and part not in USE_FLAX) or top in PEERS or second == "_src":
            yield name


def is_offered(part, name):
    init = Path(part, "__init__.py")
    if name.startswith("_") or init not in SOURCES:
        return not name.startswith("_")
    aliases = (node for node in ast.walk(ast.parse(SOURCES[init])) if isinstance(node, ast.alias))
    return name in {alias.asname or alias.name for alias in aliases}


def cycle(sources):
    """Files that import each other in a circle, or `None`."""
    modules = {
        ".".join(["probjax", *path.with_suffix("").parts]).removesuffix(".__init__"): path
        for path in sources
    }
    graph = {}
    for module, path in modules.items():
        names = imported_names(path, sources[path])
        graph[module] = {name if name in modules else name.rpartition(".")[0] for name in names}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_a_part_imports_only_what_earlier_parts_offer():
    found = {str(path): list(violations(path, source)) for path, source in SOURCES.items()}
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
        ("posteriors/_x.py", "from flax import nnx"),
        ("nn/_x.py", "from jax._src import core"),
        ("special/_x.py", "import scipy.special"),
        ("distributions/_interop/to_numpyro.py", "import numpyro"),
        ("training/_x.py", "from probjax.nn._network.state import seeded"),
        ("training/_x.py", "from probjax.nn import _network"),
        ("training/_x.py", "from probjax._devices import placement"),
        ("training/_x.py", "import probjax.data._rows"),
    ],
)
def test_the_check_sees_violations(path, source):
    assert list(violations(Path(path), source))


def test_no_files_import_each_other_in_a_circle():
    assert cycle(SOURCES) is None
    a, b = "from probjax.nn._b import g", "def g():\n    from probjax.nn import _a"
    assert cycle({Path("nn/_a.py"): a, Path("nn/_b.py"): b})


def test_a_folder_holds_at_most_20_files_unless_they_are_of_one_kind():
    folders = [path.parent.as_posix() for path in SOURCES]
    assert {folder for folder in folders if folders.count(folder) > 20} <= OF_ONE_KIND


def test_importing_loads_jax_alone():
    heavy = {"flax", "numpyro", "optax", "orbax", "tqdm"}
    code = f"import sys, probjax; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
