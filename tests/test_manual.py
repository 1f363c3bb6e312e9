"""The parts of `make docs` that are ours. The build itself, which is strict, runs in CI."""

import re
import types

import pytest

import probjax as pj

pytest.importorskip("sphinx", reason="the dependency group `docs` is not installed")

from scripts import api_reference, interface, manual


def reference():
    return "\n".join(api_reference.Reference().pages().values())


def entries(text):
    found = re.findall(r"^\.\. py:\w+:: (\w+).*\n +:module: (\S+)", text, re.M)
    return [f"{module}.{name}" for name, module in found]


def test_every_public_name_is_listed_once_under_its_shortest_name():
    parts = [m for name in pj.__all__ if isinstance(m := getattr(pj, name), types.ModuleType)]
    expected = [f"probjax.{name}" for name in pj.__all__ if getattr(pj, name) not in parts]
    for part in (*parts, pj.sklearn):
        own = [n for n in part.__all__ if getattr(pj, n, None) is not getattr(part, n)]
        expected += [f"{part.__name__}.{name}" for name in own]
    text = reference()
    assert sorted(entries(text)) == sorted(expected)
    assert not re.findall(r"\S+\._\w+\.\w+", text)


def test_every_public_method_is_in_the_entry_of_its_class():
    api, listed = api_reference.Reference(), interface.LIST.read_text("utf-8")
    missing, count = [], 0
    for cls, path in api.classes.items():
        entry = api.entry(path, cls)
        for name in re.findall(rf"^{re.escape(path)}\.((?:__|[^\W_])\w*)\(", listed, re.M):
            count += 1
            missing += [f"{path}.{name}"] * (f"method:: {name}(" not in entry)
    assert count > 50
    assert missing == []


def test_a_new_name_needs_no_edit(monkeypatch):
    def novel(x, *, scale=2.0):
        """Gives ``Array``s."""

    monkeypatch.setattr(pj.special, "novel", novel, raising=False)
    monkeypatch.setattr(pj.special, "__all__", [*pj.special.__all__, "novel"])
    entry = "novel(x, *, scale=2.0)\n   :module: probjax.special\n\n   Gives ``Array``\\ s."
    assert entry in reference()


def test_a_missing_name_is_a_warning(monkeypatch):
    objects, warnings = dict.fromkeys(entries(reference())), []
    del objects["probjax.fit"]
    monkeypatch.setattr(api_reference.logger, "warning", lambda _, path: warnings.append(path))
    env = types.SimpleNamespace(domains={"py": types.SimpleNamespace(objects=objects)})
    api_reference.check_complete(None, env)
    assert warnings == ["probjax.fit"]


@pytest.mark.parametrize(
    ("path", "present", "absent"),
    [
        ("probjax.Normal", "Normal(loc=0.0, scale=1.0, *, validate_args=None)", "log_prob"),
        ("probjax.Distribution", "py:method:: broadcast_to(batch_shape)", "Batched"),
        ("probjax.Categorical", "py:property:: num_classes", "ClassProbs"),
        ("probjax.nn.Bayesian", "py:class:: Bayesian\n", "Bayesian("),
        (
            "probjax.nn.Ensemble",
            "Ensemble(models, *, vectorize=None, params=None)",
            "py:method:: train",
        ),
    ],
)
def test_a_class_shows_its_arguments_and_what_it_adds(path, present, absent):
    api = api_reference.Reference()
    entry = api.entry(path, next(cls for cls, name in api.classes.items() if name == path))
    assert present in entry
    assert absent not in entry


def test_navigation_follows_the_home_page_and_leaves_out_no_notebook():
    home = "## Start\n| [A](a.md) | See [B](b.md) |\n## Notebooks\n| [Z](../notebooks/z.ipynb) |\n"
    text = manual.navigation(home, {"docs/a", "notebooks/y", "notebooks/z"})
    assert re.findall(r"^(?::caption: )?([\w.].*)", text, re.M) == [
        *("Start", "A <a>"),
        *("Notebooks", "Z <../notebooks/z>", "../notebooks/y"),
    ]


def test_only_resources_from_other_hosts_are_found():
    page = """<script src="https://a.invalid/x.js"></script><link rel="x" href="//b.invalid/y.css">
    <a href="https://c.invalid/">text</a><img src="../plot.png">"""
    assert manual.REMOTE_RESOURCE.findall(page) == ["https://a.invalid/x.js", "//b.invalid/y.css"]
