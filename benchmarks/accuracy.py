"""The share of points at which log_prob / cdf / icdf are right in float32, beside the peers.

Target: 99.9%. `tests/distributions/sweep.py` says what right means. A dash is a missing method.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import peers
from common import hardware, print_table, run_case

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.distributions.cases import CASES
from tests.distributions.sweep import is_right, run_probjax

METHODS = ("log_prob", "cdf", "icdf")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--torch-python", default=sys.executable, help="an interpreter with PyTorch")
args = parser.parse_args()
warnings.simplefilter("ignore", RuntimeWarning)

runs = {name: run_probjax(case) for name, case in CASES.items()}
results = {"probjax": {f"{name} {m}": run[3][m] for name, run in runs.items() for m in METHODS}}
with tempfile.TemporaryDirectory() as folder:
    points, answers = Path(folder, "points.npz"), Path(folder, "answers.npz")
    np.savez(points, **{name: [*params, p, x] for name, (params, p, x, _) in runs.items()})
    for peer in peers.PEERS:
        python = args.torch_python if peer == "PyTorch" else sys.executable
        try:
            run_case(peers.__file__, peer, points, answers, python=python)
        except subprocess.CalledProcessError:
            print(f"{peer} did not run, and is left out.")
        else:
            results[peer] = dict(np.load(answers))


def share(library, name, method):
    if (got := results[library].get(f"{name} {method}")) is None:
        return np.nan
    params, p, x, _ = runs[name]
    return 100 * is_right(CASES[name], method, params, p if method == "icdf" else x, got).mean()


def cell(shares):
    return " / ".join("-" if np.isnan(s) else f"{s:.2f}".rstrip("0").rstrip(".") for s in shares)


table = np.array([[[share(lib, name, m) for m in METHODS] for lib in results] for name in CASES])
rows = [*zip(CASES, table, strict=True), ("Mean of those offered", np.nanmean(table, 0))]
print(hardware())
print_table(["% right", *results], [[name, *map(cell, shares)] for name, shares in rows])
