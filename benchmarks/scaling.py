"""Time of an epoch of `fit`, and the memory it adds, at one and at ten times the rows.

Target: time in proportion to the rows, and no extra copy of the data.
"""

import argparse
import json
import resource
import sys

import numpy as np
from common import hardware, print_table, run_case


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(rows):
    from network import epoch_seconds

    rng = np.random.default_rng(0)
    x, y = rng.random((rows, 784), np.float32), rng.integers(10, size=rows, dtype=np.int32)
    name, before = hardware(), peak_megabytes()
    seconds = min(epoch_seconds((x, y), epochs=3)[1:])
    return name, x.nbytes / 1e6, seconds, peak_megabytes() - before


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=60_000)
parser.add_argument("--case", action="store_true", help=argparse.SUPPRESS)
args = parser.parse_args()
if args.case:
    print(json.dumps(measure(args.rows)))
else:
    table = []
    for rows in (args.rows, 10 * args.rows):
        name, size, seconds, added = run_case(__file__, "--case", "--rows", rows)
        table.append([f"{rows:,}", f"{size:.0f} MB", f"{seconds:.3f} s", f"{added:.0f} MB"])
    print(name)
    print_table(["Rows", "Data", "Epoch", "Peak host memory added"], table)
