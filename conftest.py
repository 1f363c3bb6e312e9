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
# Files that check our own formulas and logic, or that hardly use JAX. What they need of JAX and
# Flax is covered by the other quick tests, which run on both versions.
ONE_JAX = [
    "probjax/*",
    "tests/*/test_accuracy.py",
    "tests/bijectors/test_domain_map.py",
    "tests/bijectors/test_edges.py",
    "tests/bijectors/test_monotone.py",
    "tests/bijectors/test_spline.py",
    "tests/bijectors/test_transformed.py",
    "tests/bijectors/test_trees.py",
    "tests/data/test_download.py",
    "tests/data/test_idx.py",
    "tests/data/test_mnist.py",
    "tests/distributions/*",
    "tests/laplace/test_curvatures.py",
    "tests/laplace/test_sample_weights_in_laplace.py",
    "tests/mcmc/*",
    "tests/moments/test_muvar.py",
    "tests/nn/test_dictionary_inputs.py",
    "tests/nn/test_ensemble.py",
    "tests/nn/test_flows.py",
    "tests/nn/test_hooks.py",
    "tests/nn/test_latent.py",
    "tests/nn/test_mc_dropout.py",
    "tests/nn/test_noise.py",
    "tests/nn/test_other_libraries.py",
    "tests/nn/test_trainable.py",
    "tests/samplers/test_categorical.py",
    "tests/samplers/test_counts.py",
    "tests/samplers/test_gamma.py",
    "tests/special/test_inverses.py",
    "tests/special/test_seams.py",
    "tests/tables/*",
    "tests/testing/test_check_bijector.py",
    "tests/training/test_autoencoding.py",
    "tests/training/test_density.py",
    "tests/training/test_early_stopping.py",
    "tests/training/test_fit.py",
    "tests/training/test_posterior_scales.py",
    "tests/training/test_predict.py",
    "tests/training/test_sample_weights.py",
    "tests/training/test_temperature.py",
    "tests/training/test_trainable.py",
    "tests/test_conformal.py",
    "tests/test_constraints.py",
    "tests/test_layers.py",
    "tests/test_manual*.py",
    "tests/test_*metrics.py",
    "tests/test_notebooks.py",
    "tests/test_plot.py",
    "tests/test_pretrained_examples.py",
    "tests/test_uci.py",
]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if matches(item, OPTIMIZED):
            item.add_marker("optimized")
        if not item.get_closest_marker("slow") and not matches(item, ONE_JAX):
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
