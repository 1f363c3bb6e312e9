"""A frozen pytree whose fields are declared in the class body."""

import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, dataclass_transform

import jax

from probjax._checks import describe
from probjax._promotion import standard_promotion_in_methods

REQUIRED: Any = inspect.Parameter.empty


@dataclasses.dataclass(frozen=True)
class Field:
    """How one attribute is passed to ``__init__`` and seen by JAX."""

    default: Any = REQUIRED
    kw_only: bool = False
    init: bool = True
    static: bool = False
    read: str | None = None  # A method that gives the attribute, in place of the stored value.
    alias: str | None = None  # The argument's name, if it is not that of the attribute.
    constraint: Any = None  # Set on the parameters of distributions.


def field(*, default: Any = REQUIRED, kw_only: bool = False) -> Any:
    """Declares a field that holds arrays or other pytrees, as a bare annotation does."""
    return Field(default, kw_only)


def static(
    *, default: Any = REQUIRED, kw_only: bool = False, init: bool = True, alias: str | None = None
) -> Any:
    """Declares a hashable field that is part of the tree's structure: a change retraces."""
    return Field(default, kw_only, init, static=True, alias=alias)


def alias(path: str) -> Any:
    """Declares a property or method that is another's, such as ``"base.mean"``."""
    return property(operator.attrgetter(path), doc=f"The same as ``{path}``.")


# Not declared frozen: mypy would then misread the parameters that a family inherits.
@dataclass_transform(eq_default=False, field_specifiers=(field, static))
class Pytree:
    """Gives subclasses an ``__init__`` from their annotations and registers them with JAX.

    ``__post_init__`` may check and convert fields. Unflattening bypasses both, so that a gradient,
    an optimiser's state or a tree of ``in_axes`` is a legal instance. Public methods run under
    ``standard_promotion``, and so do the hooks that they call.
    """

    _fields: ClassVar[dict[str, Field]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        declared = _declared_fields(cls)
        inherited = (vars(base).get("_fields", {}) for base in reversed(cls.__mro__))
        cls._fields = {name: f for fields in inherited for name, f in fields.items()} | declared
        if "__init__" not in vars(cls):
            cls.__init__ = _make_init(cls)  # type: ignore[method-assign]
        _register(standard_promotion_in_methods(cls))

    def __post_init__(self) -> None:
        """Runs once the fields are set. May change them with ``_set``."""

    @property
    def _children(self) -> dict[str, Any]:
        """The fields that are not static, by name."""
        return {name: vars(self)[name] for name, f in self._fields.items() if not f.static}

    @classmethod
    def _argument(cls, name: str) -> str:
        """What the caller of ``__init__`` knows a field as."""
        return cls._fields[name].alias or name

    def _set(self, **values: Any) -> None:
        vars(self).update(values)

    def _replace(self, **values: Any) -> Self:
        """A copy with some fields changed, and nothing checked."""
        new = copy.copy(self)
        new._set(**values)
        return new

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(
            f"{type(self).__name__} is frozen: make a new one instead of setting {name!r}"
        )

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"{type(self).__name__} is frozen")

    def __repr__(self) -> str:
        shown = (
            f"{self._argument(name)}={describe(value)}"
            for name, f in self._fields.items()
            if f.init and (value := vars(self)[name]) is not None
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def _declared_fields(cls: type) -> dict[str, Field]:
    fields = {}
    for name, annotation in inspect.get_annotations(cls).items():
        if "ClassVar" in str(annotation):
            continue
        value = vars(cls).get(name, REQUIRED)
        fields[name] = value if isinstance(value, Field) else Field(default=value)
        if fields[name].read:
            setattr(cls, name, _reader(value.read))
        elif isinstance(value, Field):
            delattr(cls, name)
    return fields


def _reader(method: str) -> property:
    return property(lambda self: getattr(self, method)())


def _make_init(cls: type[Pytree]) -> Callable[..., None]:
    kinds = {False: inspect.Parameter.POSITIONAL_OR_KEYWORD, True: inspect.Parameter.KEYWORD_ONLY}
    arguments = [(cls._argument(name), f) for name, f in cls._fields.items() if f.init]
    arguments.sort(key=lambda item: (item[1].kw_only, item[1].kw_only and item[1].static))
    signature = inspect.Signature(
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)]
        + [inspect.Parameter(name, kinds[f.kw_only], default=f.default) for name, f in arguments]
    )

    def __init__(self: Pytree, /, *args: Any, **kwargs: Any) -> None:
        try:
            given = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{cls.__name__}{inspect.signature(cls)}: {error}") from None
        self._set(**{n: given.get(f.alias or n, f.default) for n, f in cls._fields.items()})
        self.__post_init__()

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__


def _register(cls: type[Pytree]) -> None:
    children = [name for name, f in cls._fields.items() if not f.static]
    statics = [name for name, f in cls._fields.items() if f.static]
    keys = [jax.tree_util.GetAttrKey(name) for name in children]

    def flatten(tree: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
        values = vars(tree)
        return [values[name] for name in children], tuple(values[name] for name in statics)

    def flatten_with_keys(tree: Pytree) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves, structure = flatten(tree)
        return list(zip(keys, leaves, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], leaves: Iterable[Any]) -> Pytree:
        tree = object.__new__(cls)
        vars(tree).update(zip(children + statics, (*leaves, *structure), strict=True))
        return tree

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


def paired(
    given: Any, tree: Any, subject: str, error: type[Exception]
) -> list[tuple[Any, Any, Any]]:
    """The path of each leaf or ``None`` in ``given``, its value, and the part of ``tree`` there."""
    structure: Any
    found, structure = jax.tree.flatten_with_path(given, lambda x: x is None)
    try:
        parts = structure.flatten_up_to(tree)
    except (TypeError, ValueError) as cause:
        raise error(f"{subject} must be a {jax.tree.structure(tree)}, got {structure}") from cause
    return [(*item, part) for item, part in zip(found, parts, strict=True)]
