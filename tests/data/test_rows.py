import jax.numpy as jnp
import numpy as np
import pytest

from probjax.data._rows import count_rows


@pytest.mark.parametrize(
    ("tree", "rows"),
    [
        (np.ones((4, 2)), 4),
        ({"x": (jnp.ones((3, 2)), np.ones(3)), "mask": None}, 3),
        ((np.ones((0, 2)), np.ones(0)), 0),
    ],
)
def test_counts_the_shared_first_axis(tree, rows):
    assert count_rows(tree) == rows


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ((np.ones(3), {"y": np.ones(4)}), r"same number.*val\[0\] has 3 rows.*\['y'\] has 4 rows"),
        ((np.ones(3), 1.0), r"first axis.*val\[0\] has 3 rows, val\[1\] is a scalar"),
        ((), r"val must hold at least one array, got \(\)"),
        (None, "val must hold at least one array, got None"),
    ],
)
def test_errors_name_the_argument_and_its_leaves(tree, message):
    with pytest.raises(ValueError, match=message):
        count_rows(tree, "val")


def test_a_long_list_of_labels_gets_a_short_error():
    with pytest.raises(ValueError, match=r"data\[1\]\[0\] is a scalar.*numpy\.asarray") as error:
        count_rows((np.ones(1000), [0] * 1000))
    assert len(str(error.value)) < 300
