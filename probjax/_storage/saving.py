"""Saving and loading models, distributions and bijectors."""

import os
from typing import Any, TypeVar

import jax

from probjax._promotion import standard_promotion
from probjax._storage.checksums import is_spread
from probjax._storage.contents import Contents, is_numeric
from probjax._storage.faults import DamagedError
from probjax._storage.locations import locate
from probjax._storage.manifest import encode, holds_module, read_best, read_item, read_manifest
from probjax._storage.store import Store
from probjax.nn import as_given, as_nnx, is_equinox

_T = TypeVar("_T")


@standard_promotion
def save(path: str | os.PathLike[str], model: Any) -> None:
    """Writes the arrays of ``model`` to the folder ``path``, in place of an earlier save.

    If this fails, or the process is killed, the earlier save is still there. In a job of several
    processes, all must call it.

    Args:
        path: A folder that is new, is empty or holds an earlier save; local, or on Google
            Cloud Storage as in ``"gs://bucket/model"``.
        model: A Flax module, a distribution, a bijector, or any pytree of those and of arrays; or
            an Equinox model.

    Raises:
        FileExistsError: If ``path`` holds something else, or another save is writing to it.
        OSError: If writing fails.
    """
    store = Store(locate(path, "save: path"), "save")
    arguments = encode({"model": Contents(_saved_form(model), "save: model")})
    with store.claim("model"):
        store.replace(arguments)


@standard_promotion
def load(path: str | os.PathLike[str], like: _T, *, check_settings: bool = True) -> _T:
    """Restores a saved model or checkpoint. All code comes from ``like``, and none from the save.

    Args:
        path: What ``save`` wrote, or a ``checkpoint_dir`` of ``fit``, for its latest model, or
            with ``patience`` its best.
        like: An object built as the saved one was, with any values, or only shapes as from
            ``nnx.eval_shape``. Each array is loaded to where the one in ``like`` lives.
        check_settings: Whether ``like`` must also have the saved model's plain settings and
            functions, such as strides and activations. Its arrays must match in any case.

    Returns:
        A copy of ``like`` with the arrays, and the training or evaluation mode, that were saved.

    Raises:
        FileNotFoundError: If ``path`` holds no save.
        ValueError: If the save is damaged, has a newer format or does not match ``like``.
        OSError: If reading fails.
    """
    folder, contents = locate(path, "load: path"), Contents(_saved_form(like), "load: like")
    store = Store(folder, "load", together=any(map(is_spread, contents.arrays.values())))

    def read(step: Any) -> list[_T]:
        manifest, own = read_manifest(step), contents
        if _is_equinox_model(like) and holds_module(manifest):  # As `fit` writes it.
            own = Contents(as_nnx(like), "load: like")
        latest = read_item(step, manifest, "model", own, check_settings)
        return [as_given(read_best(step, manifest, "model", latest), like)]

    while kind := store.kind:
        listed = store.numbers(), (latest := store.latest_committed())
        try:
            if kind == "run" and (found := store.read_latest(read)):
                return found[0]
            if kind == "model" and latest is not None:
                return store.read(latest, read)[0]
        except (DamagedError, FileNotFoundError):
            if (store.numbers(), store.latest_committed()) == listed:
                raise
        # A writer may have replaced the step while it was being read.
        if (store.numbers(), store.latest_committed()) == listed:
            break
    reason = "holds no finished save of probjax" if folder.exists() else "does not exist"
    raise FileNotFoundError(f"load: {folder} {reason}")


def _saved_form(model: Any) -> Any:
    """An Equinox model is saved as any pytree is, unless it has leaves such as functions."""
    is_plain = not _is_equinox_model(model) or all(map(is_numeric, jax.tree.leaves(model)))
    return model if is_plain else as_nnx(model)


def _is_equinox_model(x: Any) -> bool:
    return is_equinox(x) and callable(x)
