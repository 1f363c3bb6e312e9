import dataclasses
import inspect
import pickle

import jax
import pytest

from probjax._pytree import Pytree, field, static


class Line(Pytree):
    slope: float
    offset: float = field(default=0.0, kw_only=True)
    name: str = static(default="line")

    def __post_init__(self):
        if self.slope == 0:
            raise ValueError("flat")


def test_init_follows_the_annotations():
    assert str(inspect.signature(Line)) == "(slope, name='line', *, offset=0.0)"
    assert repr(Line(2.0, offset=1.0)) == "Line(slope=2.0, offset=1.0, name='line')"
    with pytest.raises(TypeError, match=r"Line.*missing.*'slope'"):
        Line()


def test_static_fields_are_structure_and_the_rest_are_named_leaves():
    leaves = jax.tree.leaves_with_path(Line(2.0))
    assert {jax.tree_util.keystr(path): x for path, x in leaves} == {".slope": 2, ".offset": 0}
    assert jax.tree.structure(Line(1.0, "a")) != jax.tree.structure(Line(1.0, "b"))


def test_unflattening_skips_the_checks():
    assert jax.tree.map(lambda x: 0 * x, Line(2.0)).slope == 0


def test_is_frozen_and_pickles():
    line = pickle.loads(pickle.dumps(Line(2.0)))
    assert line.slope == 2
    with pytest.raises(dataclasses.FrozenInstanceError, match="slope"):
        line.slope = 1.0
