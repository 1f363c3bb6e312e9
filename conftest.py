"""Keeps compiling cheap, and marks tests by their paths. See "Tests" in `docs/contributing.md`."""

import gc
import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

import pytest

ROOT = Path(__file__).parent

# Compilations are cached between runs, in this process and in those it starts.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".cache" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# The tests check float32 results, and accelerators multiply matrices in less by default.
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
os.environ.setdefault("MPLBACKEND", "agg")
# Tracing makes millions of objects that JAX's caches keep, so most collections would find nothing.
gc.set_threshold(100_000, 20, 100)

pytest_plugins = ["tests.compiling"]

# Files that are about rounding, or about equal bits, from their first test to their last.
OPTIMIZED = [
    "tests/samplers/*",
    "tests/special/*",
    "tests/*accuracy.py",
    "tests/bijectors/test_edges.py",
    "tests/distributions/test_counts.py",
    "tests/distributions/test_draws.py",
    "tests/distributions/test_extremes.py",
    "tests/distributions/test_reference_data.py",
]
# Files that rest on jaxprs, Flax's internals, export or saved formats. Their quick tests run on the
# newest JAX too. The others check our own formulas and logic, on top of what these cover.
EVERY_JAX = [
    "tests/jaxpr/*",
    "tests/jobs/test_export.py",
    "tests/jobs/test_lowering.py",
    "tests/jobs/test_old_formats.py",
    "tests/jobs/test_save.py",
    "tests/laplace/test_any_model.py",
    "tests/moments/test_batch_axis.py",
    "tests/moments/test_rules.py",
    "tests/nn/test_bayesianize.py",
    "tests/nn/test_inner_model.py",
    "tests/testing/test_check_distribution.py",
    "tests/training/test_elbo.py",
    "tests/training/test_refit.py",
    "tests/training/test_repeated_predictions.py",
    "tests/test_cost.py",
    "tests/test_interface.py",
    "tests/test_jax_internals.py",
    "tests/test_package.py",
    "tests/test_promotion.py",
]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if matches(item, OPTIMIZED):
            item.add_marker("optimized")
        if not item.get_closest_marker("slow") and matches(item, EVERY_JAX):
            item.add_marker("every_jax")
    # Going back to optimized code empties JAX's caches, so those tests come before the others.
    items.sort(key=lambda item: not item.get_closest_marker("optimized"))
    # The longest start first, so that they do not run alone at the end.
    items.sort(key=lambda item: not matches(item, ["tests/jobs/test_scale.py"]))


def matches(item: pytest.Item, patterns: list[str]) -> bool:
    return any(fnmatch(item.nodeid.partition("::")[0], pattern) for pattern in patterns)


@pytest.fixture
def strict_promotion() -> Iterator[None]:
    """Makes implicit rank and type promotion an error, as many research codebases do."""
    import jax  # After the settings above.

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield
