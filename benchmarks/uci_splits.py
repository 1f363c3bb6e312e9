"""Ways to part a table, whose last column is the target, into training and held-out rows."""

import numpy as np


def splits(table, count, validation=False):
    """The random ones of Hernández-Lobato and Adams (2015)."""
    rng, n = np.random.RandomState(1), len(table)
    for _ in range(count):
        seen, held_out = np.split(table[rng.choice(range(n), n, replace=False)], [round(0.9 * n)])
        if validation:
            held_out, seen = np.split(seen, [round(0.12 * len(seen))])
        yield seen, held_out


def shifts(table):
    """For each input, its top fifth and then its middle third are held out."""
    n = len(table)
    for column in table.T[:-1]:
        order = np.argsort(column, kind="stable")
        for rows in (order[n - n // 5 :], order[n // 3 : 2 * n // 3]):
            yield np.delete(table, rows, 0), table[rows]
