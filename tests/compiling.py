"""A pytest plugin: on jax 0.10, XLA optimizes machine code only in tests marked `optimized`.

Tests run small programs once, so compiling is most of their time. `XLA_FLAGS` would hold for the
whole process, so the options are added to each compilation, where they also enter the cache's key.
Later versions gain little, and miscompile some gradients at any level but the default.
"""

import os

import jax
import pytest
from jax._src import compiler

CAN_BE_CHEAP = jax.__version_info__ < (0, 11)
CHEAP = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,  # The older emitters take half the time.
}

# At level 0, some gradients come out NaN with LLVM's fast instruction selector (BatchNorm before
# Dropout, on jax 0.10.2). Higher levels never use it, so this flag changes nothing for them.
NO_FAST_SELECTOR = "--xla_backend_extra_options=-fast-isel=false"
if CAN_BE_CHEAP and NO_FAST_SELECTOR not in (flags := os.environ.get("XLA_FLAGS", "")):
    os.environ["XLA_FLAGS"] = f"{flags} {NO_FAST_SELECTOR}".strip()

default_options = compiler.get_compile_options


def cheap_options(*args, env_options_overrides=None, **kwargs):
    overrides = CHEAP | (env_options_overrides or {})
    return default_options(*args, env_options_overrides=overrides, **kwargs)


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile every test as users do")


@pytest.hookimpl(tryfirst=True)  # Before the fixtures.
def pytest_runtest_setup(item):
    optimized = item.config.getoption("optimized") or item.get_closest_marker("optimized")
    if CAN_BE_CHEAP and not optimized and jax.default_backend() == "cpu":
        compiler.get_compile_options = cheap_options
    elif compiler.get_compile_options is cheap_options:
        compiler.get_compile_options = default_options
        jax.clear_caches()  # They would serve the unoptimized programs.
