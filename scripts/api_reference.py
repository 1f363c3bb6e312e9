"""A Sphinx extension that writes docs/api/ from each public module's `__all__`.

It stands in for autodoc, which would show private modules and base classes, the signature of a Flax
module's metaclass, and all of `Distribution`'s methods again for each family.
"""

import collections
import importlib
import inspect
import pkgutil
import re
import textwrap
import typing
from pathlib import Path

from sphinx.ext.napoleon import Config
from sphinx.ext.napoleon.docstring import GoogleDocstring
from sphinx.util import logging

import probjax as pj
from scripts.interface import FOR_LIBRARIES, PROTOCOLS, RESULTS, Named, is_ours

logger = logging.getLogger(__name__)

STYLE = Config(napoleon_use_ivar=True)


def modules():
    names = [m.name for m in pkgutil.iter_modules(pj.__path__) if not m.name.startswith("_")]
    return [*(importlib.import_module(f"probjax.{name}") for name in names), pj]


def public_names():
    """For each module, its objects by the shortest names that reach them. None is there twice."""
    found, seen = {}, set()
    for module in modules():
        found[module] = {}
        for name in module.__all__:
            value = getattr(module, name)
            at_top = name in pj.__all__ and getattr(pj, name) is value
            path = f"{'probjax' if at_top else module.__name__}.{name}"
            if path not in seen and not inspect.ismodule(value):
                found[module][path] = value
            seen.add(path)
    return found


def docstring(value):
    text = inspect.cleandoc(value.__doc__ or "")
    # In reStructuredText a letter cannot follow a literal, as it does in a plural.
    text = re.sub(r"``[^`]+``(?=(\w)?)", lambda m: m[0] + "\\ " * bool(m[1]), text)
    return str(GoogleDocstring(text, STYLE))


def directive(kind, head, *paragraphs, options=()):
    body = "\n".join(options) + "\n\n" + "\n\n".join(filter(None, paragraphs))
    return f".. py:{kind}:: {head}\n{textwrap.indent(body, '   ')}\n"


class Reference:
    def __init__(self):
        self.modules = public_names()
        self.classes = {
            value: path
            for names in self.modules.values()
            for path, value in names.items()
            if inspect.isclass(value) and is_ours(value)
        }

    def pages(self):
        """The text of each module's page, by the module's name."""
        return {m.__name__: self.page(m, names) for m, names in self.modules.items() if names}

    def page(self, module, names):
        title = module.__name__
        head = f"{title}\n{'=' * len(title)}\n\n.. py:module:: {title}\n"
        # A base class such as `Distribution` comes first, since it has the methods of the rest.
        heirs = collections.Counter(map(self.base, self.classes))
        entries = (self.entry(p, names[p]) for p in sorted(names, key=lambda p: heirs[p] < 2))
        return "\n".join([head, docstring(module), "\n.. py:currentmodule:: None\n", *entries])

    def entry(self, path, value):
        module, _, name = path.rpartition(".")
        options = [f":module: {module}"]
        if typing.get_origin(value) or (inspect.isclass(value) and not is_ours(value)):
            return directive("type", name, "An alias, for use in annotations.", options=options)
        if inspect.isclass(value):
            return self.class_entry(name, value, options)
        if callable(value):
            head = name + self.signature(value)
            function = directive("function", head, docstring(value), options=options)
            if inspect.isroutine(value):
                return function
            # An object such as `biject_to` has methods of its own.
            return "\n".join([function, *self.members(type(value), of=path)])
        if isinstance(value, pj.constraints.Constraint):
            return directive("data", name, f"A value must be {value}.", options=options)
        return directive("data", name, docstring(value), options=options)

    def class_entry(self, name, cls, options):
        kind = "exception" if issubclass(cls, BaseException) else "class"
        # Not the signature of the class, which for a Flax module is that of its metaclass.
        constructor = vars(cls).get("__new__") or cls.__init__
        is_result = name in RESULTS
        if kind == "class" and not is_result and typing.Protocol not in cls.__bases__:
            name += self.signature(constructor, bound=True).partition(" -> ")[0]
        fields = cls._fields if issubclass(cls, pj.Distribution) else {}
        facts = [
            f"``{f.alias or n}`` must be {f.constraint}." for n, f in fields.items() if f.constraint
        ]
        if is_result and "Attributes:" not in cls.__doc__:
            attributes = [f"``{n}``" for n in inspect.get_annotations(cls) if not n.startswith("_")]
            facts += [f"Has {', '.join(attributes)}."] * bool(attributes)
        if base := self.base(cls):
            facts.append(f"Extends :py:class:`{base}`.")
        parts = docstring(cls), " ".join(facts), *self.members(cls)
        return directive(kind, name, *parts, options=options)

    def base(self, cls):
        """The name of the nearest class that users know."""
        for base in cls.__mro__[1:]:
            if base in self.classes:
                return self.classes[base]
            if base.__module__.startswith("flax."):
                return f"flax.nnx.{base.__name__}"
            if issubclass(base, BaseException):
                return base.__name__
        return None

    def members(self, cls, of=None):
        """Entries for what `cls` adds to its public bases, through private ones too.

        `of` names an instance, whose methods are then listed under that name.
        """
        known = {c for base in cls.__mro__[1:] if base in self.classes for c in base.__mro__}
        owners = [c for c in cls.__mro__ if c not in known and is_ours(c)]
        for name in dict.fromkeys(name for owner in owners for name in vars(owner)):
            if name in FOR_LIBRARIES or (name.startswith("_") and (of or name not in PROTOCOLS)):
                continue
            member = inspect.getattr_static(cls, name)
            function = member.fget if isinstance(member, property) else getattr(cls, name)
            if not inspect.isroutine(function):
                continue
            if not function.__doc__ and any(name in vars(base) for base in known):
                continue
            if isinstance(member, property):
                yield directive("property", name, docstring(function))
            else:
                head = name + self.signature(function, bound=inspect.isfunction(member))
                kind = "classmethod" if isinstance(member, classmethod) else "method"
                yield directive(kind, f"{of}.{head}" if of else head, docstring(function))

    def signature(self, function, *, bound=False):
        """With defaults, and with no annotation but a result of a public class."""
        signature = inspect.signature(function)
        parameters = [
            p.replace(annotation=p.empty, default=self.default(p.default))
            for p in list(signature.parameters.values())[bound:]
        ]
        result = signature.return_annotation
        paths = [p for c, p in self.classes.items() if result in (c, c.__name__)]
        return str(inspect.Signature(parameters)) + (f" -> ~{paths[0]}" if len(paths) == 1 else "")

    def default(self, value):
        if value is inspect.Parameter.empty:
            return value
        text = getattr(value, "__qualname__", repr(value))
        return Named("..." if "<" in text else text)


def write_pages(app):
    folder = Path(app.confdir, "api")
    folder.mkdir(exist_ok=True)
    for stale in folder.glob("*.rst"):
        stale.unlink()
    for name, text in Reference().pages().items():
        (folder / f"{name}.rst").write_text(text, "utf-8")


def list_modules(app, docname, source):
    if docname == "docs/api":
        rows = [
            f"| {{doc}}`api/{m.__name__}` | {m.__doc__.splitlines()[0]} |"
            for m, names in public_names().items()
            if names
        ]
        table = "\n".join(["| Module | Holds |", "|---|---|", *rows])
        source[0] += f"\n{table}\n\n```{{toctree}}\n:hidden:\n:glob:\n\napi/*\n```\n"


def check_complete(app, env):
    """Holds the names against the entries that Sphinx has read."""
    for names in public_names().values():
        for path in names.keys() - env.domains["py"].objects.keys():
            logger.warning("%s is missing from the API reference", path)


def setup(app):
    app.connect("builder-inited", write_pages)
    app.connect("source-read", list_modules)
    app.connect("env-check-consistency", check_complete)
    return {"parallel_read_safe": True}
