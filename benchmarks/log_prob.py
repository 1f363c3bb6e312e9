"""What accuracy costs: the time of a compiled log_prob on 100,000 points, beside NumPyro's.

Targets: at most 1.5 times NumPyro's time at the median over families, and a first call in about
2 seconds or less. Every point has its own parameters.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
import peers
from common import hardware, print_table, run_case

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.distributions.cases import CASES

POINTS = 100_000


def measure(make, case):
    twin = case.reference(*case.example)
    x = jax.numpy.float32(np.resize(twin.rvs(1000, random_state=0), POINTS))
    params = [jax.numpy.full(POINTS, float(value)) for value in case.example]
    f, seconds = jax.jit(lambda params, x: make(*params).log_prob(x)), []
    for _ in range(41):
        start = time.perf_counter()
        f(params, x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return seconds[0], 1e9 * float(np.median(seconds[1:])) / POINTS


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--case", choices=["probjax", "NumPyro"], help=argparse.SUPPRESS)
if library := parser.parse_args().case:
    theirs = peers.numpyro()[0]
    makers = theirs if library == "NumPyro" else {name: CASES[name].make for name in theirs}
    print(json.dumps({name: measure(make, CASES[name]) for name, make in makers.items()}))
else:
    ours, theirs = (run_case(__file__, "--case", library) for library in ("probjax", "NumPyro"))
    ratios = {name: ours[name][1] / theirs[name][1] for name in ours}
    rows = [
        [name, f"{ns:.1f}", f"{theirs[name][1]:.1f}", f"{ratios[name]:.2f}", f"{first:.2f}"]
        for name, (first, ns) in ours.items()
    ]
    print(hardware())
    print_table(["", "probjax, ns", "NumPyro, ns", "Ratio", "First call, s"], rows)
    print(f"Median ratio: {np.median(list(ratios.values())):.2f}")
