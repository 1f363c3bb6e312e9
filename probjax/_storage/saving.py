"""Saving and loading models, distributions and bijectors."""

import os
from typing import Any, TypeVar

from probjax._storage.contents import Contents
from probjax._storage.manifest import encode, read_item, read_manifest
from probjax._storage.store import Store, locate

_T = TypeVar("_T")


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Writes the arrays of ``model`` to the folder ``path``, in place of an earlier save.

    If this fails, or the process is killed, the earlier save is still there. In a job of several
    processes, all must call it.

    Args:
        path: A folder that is new, is empty or holds an earlier save; or a URL that Orbax can write
            to, such as ``"gs://bucket/model"``.
        model: A Flax module, a distribution, a bijector, or any pytree of those and of arrays.

    Raises:
        FileExistsError: If ``path`` holds something else.
        OSError: If writing fails.
    """
    store = Store(locate(path, "save: path"), "save")
    arguments = encode({"model": Contents(model, "save: model")})
    store.claim("model")
    store.good = store.steps()
    store.write(max(store.numbers(), default=0) + 1, arguments)
    store.finish(keep=1)


def load(path: str | os.PathLike[str], like: _T) -> _T:
    """Restores a saved model or checkpoint. All code comes from ``like``, and none from the save.

    Args:
        path: What ``save`` wrote, or a ``checkpoint_dir`` of ``fit``, for its latest model.
        like: An object built as the saved one was, with any values, or only shapes as from
            ``nnx.eval_shape``. Each array is loaded to where the one in ``like`` lives.

    Returns:
        A copy of ``like`` with the arrays, and the training or evaluation mode, that were saved.

    Raises:
        FileNotFoundError: If ``path`` holds no save.
        ValueError: If the save is damaged, has a newer format or does not match ``like``.
    """
    store = Store(locate(path, "load: path"), "load")
    contents = Contents(like, "load: like")

    def read(step: Any) -> list[_T]:
        return [read_item(step, read_manifest(step), "model", contents)]

    found = None
    if store.kind == "run":
        found = store.read_latest(read, lambda fault: [fault])
    elif store.kind == "model" and (step := store.latest_committed()):
        found = read(step)
    if found is None:
        reason = "holds no finished save of probjax" if store.folder.exists() else "does not exist"
        raise FileNotFoundError(f"load: {store.folder} {reason}")
    return found[0]
