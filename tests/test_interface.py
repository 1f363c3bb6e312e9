"""The public names and signatures are those of `interface.txt`, which users' programs rely on."""

import inspect
import pkgutil

import pytest

import probjax as pj
from scripts import interface

MODULES = [pj, *(m for name in pj.__all__ if inspect.ismodule(m := getattr(pj, name)))]
MODULES.append(pj.sklearn)  # Which `scripts.interface` has imported.


def test_the_interface_is_the_listed_one():
    listed, found = set(interface.LIST.read_text("utf-8").splitlines()), set(interface.lines())
    assert sorted(listed - found) == [], "released names may only gain optional arguments"
    assert sorted(found - listed) == [], "list new names with `python -m scripts.interface`"


def test_every_module_is_private_or_exported():
    names = {m.name for m in pkgutil.walk_packages(pj.__path__, "probjax.") if "._" not in m.name}
    assert names == {module.__name__ for module in MODULES[1:]}


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_public_function_and_class_is_documented(module):
    values = {name: getattr(module, name) for name in module.__all__}
    assert [name for name, value in values.items() if callable(value) and not value.__doc__] == []


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_public_function_documents_its_arguments_and_result(module):
    missing = []
    for name in module.__all__:
        if inspect.isfunction(f := inspect.unwrap(getattr(module, name))):
            signature, text = inspect.signature(f), getattr(module, name).__doc__
            if module is pj.constraints and "\n" not in text:
                continue  # An interval, whose one line is its rule in its bounds.
            missing += [f"{name}: Args"] * (bool(signature.parameters) and "Args:" not in text)
            returns = signature.return_annotation is not None
            missing += [f"{name}: Returns"] * (returns and "Returns:" not in text)
    assert missing == []


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = pj.nothing
