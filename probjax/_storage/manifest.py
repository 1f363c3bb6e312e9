"""One saved step: a manifest in JSON, and an Orbax tree for each item. See docs/format.md."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax import Array
from jax.sharding import NamedSharding

from probjax._checks import is_key
from probjax._devices import put
from probjax._storage.checksums import checksums, is_spread, matches
from probjax._storage.contents import Contents
from probjax._storage.faults import reading
from probjax._storage.settings import differing_setting

VERSION = 1
ITEMS = ("model", "optimizer", "extras", "best_model", "best_optimizer")
MANIFEST = "manifest.json"


class MismatchError(ValueError):
    """A step holds something other than what it is to be loaded into."""


def new_handler() -> ocp.CompositeCheckpointHandler:
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add("manifest", ocp.args.JsonSave, ocp.JsonCheckpointHandler(MANIFEST))
    for item in ITEMS:
        registry.add(item, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler())
    return ocp.CompositeCheckpointHandler(handler_registry=registry)


def encode(items: Mapping[str, Contents], **further: Any) -> ocp.args.Composite:
    """What Orbax is to write."""
    manifest, trees = {"format": "probjax", "version": VERSION, **further}, {}
    for item, contents in items.items():
        entries, stored = [], []
        for name, leaf in contents.arrays.items():
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise TypeError(f"save: {item} must hold values, got only a shape at {name!r}")
            stored.append(_stored_form(leaf))
            entries.append({"name": name, **_type_of(leaf)})
            if is_key(leaf):
                entries[-1]["key_impl"] = str(jax.random.key_impl(leaf))
        manifest[item] = {
            "arrays": [
                entry | sums for entry, sums in zip(entries, checksums(stored), strict=True)
            ],
            "parts": contents.parts,
            "modes": contents.modes,
            "settings": contents.settings,
        }
        # Orbax refuses an empty array, of which the manifest says all.
        if tree := {str(i): data for i, data in enumerate(stored) if data.size}:
            trees[item] = ocp.args.PyTreeSave(tree)
    # Through text, which copies it: the run goes on while this is written.
    return ocp.args.Composite(manifest=ocp.args.JsonSave(json.loads(json.dumps(manifest))), **trees)


def read_manifest(step: epath.Path) -> dict[str, Any]:
    with reading(step, "manifest"):
        manifest = json.loads((step / "manifest" / MANIFEST).read_text())
        version = manifest["version"]
        is_newer = version > VERSION
        if not is_newer and not (version > 0 and isinstance(manifest["model"]["arrays"], list)):
            raise ValueError(f"it is not one of version {version}")
    if is_newer:
        raise ValueError(
            f"{step} has format version {version}, newer than the {VERSION} that this release of "
            "probjax reads. Open it with a later release"
        )
    return manifest


def holds_module(manifest: dict[str, Any]) -> bool:
    """Whether the model was a module, whose kind is among its settings, and not a plain pytree."""
    return "" in manifest["model"].get("settings", {})


def read_item(
    step: epath.Path,
    manifest: dict[str, Any],
    item: str,
    like: Contents,
    check_settings: bool = False,
) -> Any:
    """The saved ``item``, with the structure of ``like`` and on its devices."""
    settings = like.settings if check_settings else {}
    with reading(step, item):
        saved = manifest[item]
        entries, modes = {entry["name"]: entry for entry in saved["arrays"]}, saved["modes"]
        difference = _differing_array(entries, like) or _differing_part(saved["parts"], like)
        if not difference and (other := differing_setting(saved.get("settings", {}), settings)):
            difference = (
                f"{other}. Build like as the saved model was built, or pass check_settings=False "
                "if the difference is meant"
            )
        stored = {} if difference else _read_arrays(step / item, entries, like)
    if difference:
        raise MismatchError(f"{step} holds a different {item}: {difference}")
    stored |= {n: np.broadcast_to(stored[n], like.arrays[n].shape) for n in _shared(entries, like)}
    for name in like.arrays.keys() - stored:  # An evidence or a diagnostic, not saved.
        stored[name] = np.full(like.arrays[name].shape, np.nan, like.arrays[name].dtype)
    impls = {name: entry.get("key_impl") for name, entry in entries.items()}
    arrays = {name: _like(x, stored[name], impls.get(name)) for name, x in like.arrays.items()}
    return like.rebuild(arrays, modes)


def read_best(step: epath.Path, manifest: dict[str, Any], item: str, latest: Any) -> Any:
    """``item`` as early stopping kept it, if it did. It is saved as changes from the ``latest``."""
    if (best := f"best_{item}") not in manifest:
        return latest
    base = Contents(latest, item)
    with reading(step, best):
        like = {entry["name"]: base.arrays[entry["name"]] for entry in manifest[best]["arrays"]}
    changes = read_item(step, manifest, best, Contents(like, best))
    return base.rebuild(base.arrays | changes, base.modes)


def _read_arrays(folder: epath.Path, entries: dict[str, Any], like: Contents) -> dict[str, Any]:
    places = {n: str(i) for i, (n, e) in enumerate(entries.items()) if math.prod(e["shape"])}
    shared = _shared(entries, like)
    requests = {i: _request(None if n in shared else like.arrays.get(n)) for n, i in places.items()}

    def restore(some: dict[str, ocp.RestoreArgs]) -> dict[str, Any]:
        item = {i: 0 if i in some else ocp.PLACEHOLDER for i in requests}
        arguments = ocp.args.PyTreeRestore(item, restore_args=requests | some)
        return ocp.PyTreeCheckpointHandler().restore(folder, args=arguments)

    stored = restore(requests) if requests else {}
    arrays = {}
    for turn, (name, entry) in enumerate(entries.items()):
        data = arrays[name] = (
            stored[places[name]] if name in places else _empty(like.arrays[name], entry)
        )
        if is_spread(data):  # The processes take turns to read one such array whole, to check it.
            if turn % jax.process_count() != jax.process_index():
                continue
            data = restore({places[name]: _request(None)})[places[name]]
        if not matches(data, entry):
            raise ValueError(f"{name!r} does not match its checksum")
    return arrays


def _stored_form(leaf: Any) -> Any:
    with jax.set_mesh(None):
        data = jax.random.key_data(leaf) if is_key(leaf) else leaf
    return data if is_spread(data) else np.asarray(data)


def _request(target: Any) -> ocp.RestoreArgs:
    if is_spread(target):
        return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=target.sharding)
    return ocp.RestoreArgs(restore_type=np.ndarray)


def _empty(target: Any, entry: dict[str, Any]) -> np.ndarray:
    data = jax.eval_shape(jax.random.key_data, target) if is_key(target) else target
    return np.zeros(data.shape, data.dtype)


def _like(target: Any, data: Any, key_impl: str | None) -> Any:
    """``data`` as the kind of array that ``target`` is, on the same devices."""
    if not isinstance(target, Array | jax.ShapeDtypeStruct):
        array = np.asarray(data)
        if isinstance(target, np.ndarray):
            return array
        return array[()] if isinstance(target, np.generic) else array.item()
    with jax.set_mesh(None):
        x = jax.random.wrap_key_data(data, impl=key_impl) if key_impl else data
        sharding = target.sharding
        if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
            sharding = None  # From `eval_shape`, with no devices.
        if sharding is None or not getattr(target, "committed", True):
            return jnp.asarray(x)
        return put(x, sharding)


def _type_of(leaf: Any) -> dict[str, Any]:
    array = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
    return {"shape": list(array.shape), "dtype": str(array.dtype)}


def _per_member(types: dict[str, Any], like: Contents) -> dict[str, Any]:
    """As if no ensemble shared an array. A loaded one shares what the saved one did."""
    for path in (path for path, part in like.parts.items() if part["kind"] == "Ensemble"):
        prefix = f"{path}/members/".lstrip("/")
        own = {n: t for n, t in types.items() if n.startswith(prefix) and t["shape"]}
        count = max((t["shape"][0] for t in own.values()), default=1)
        types = types | {n: t | {"shape": [count, *t["shape"][1:]]} for n, t in own.items()}
    return types


def _shared(entries: dict[str, Any], like: Contents) -> list[str]:
    """Matrices of distributions and bijectors that were saved once for all of a batch."""
    names = []
    for name in like.matrices.intersection(entries):
        there, here = tuple(entries[name]["shape"]), like.arrays[name].shape
        if there != here and len(there) == len(here) and there[-2:] == here[-2:]:
            names += [name] * all(a in (1, b) for a, b in zip(there, here, strict=True))
    return names


def _is_report(name: str, like: Contents) -> bool:
    """A posterior's ``log_evidence`` or ``diagnostics``, which no prediction reads."""
    found = re.fullmatch(r"(?:(.*)/)?(?:log_evidence|diagnostics/\w+)", name)
    return found is not None and like.parts.get(found[1] or "", {}).get("kind") == "Bayesian"


def _differing_array(entries: dict[str, Any], like: Contents) -> str | None:
    def text(entry: dict[str, Any] | None) -> str:
        return "absent" if entry is None else f"{entry['dtype']}{entry['shape']}"

    types = {name: _type_of(leaf) for name, leaf in like.arrays.items()}
    types |= {n: types[n] | {"shape": entries[n]["shape"]} for n in _shared(entries, like)}
    entries, types = _per_member(entries, like), _per_member(types, like)
    for name in entries | types:
        there, here, leaf = text(entries.get(name)), text(types.get(name)), like.arrays.get(name)
        # `fit` turns a model's Python and NumPy values into JAX's, which have 32 bits.
        is_narrowed = isinstance(leaf, np.ndarray | np.generic | int | float | complex) and (
            there == text(_type_of(jax.typeof(leaf)))
        )
        is_optional = "absent" in (there, here) and _is_report(name, like)
        if there != here and not is_narrowed and not is_optional:
            return f"the first differing leaf is {name!r}, which is {there} there and {here} here"
    return None


def _differing_part(parts: dict[str, Any], like: Contents) -> str | None:
    absent = {"kind": "another kind of thing"}
    for name in parts | like.parts:
        there, here = parts.get(name, absent), like.parts.get(name, absent)
        # A setting that only one side knows is from another release.
        for setting in (s for s in ("kind", *there) if s in here and there[s] != here[s]):
            subject = repr(name) if name else "the whole"
            subject = subject if setting == "kind" else f"the {setting} of {subject}"
            return f"{subject} is {there[setting]} there and {here[setting]} here"
    return None
