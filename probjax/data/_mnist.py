"""MNIST and Fashion-MNIST, from files at hand or else by download."""

import os
from pathlib import Path

from probjax.data._catalog import FASHION_MNIST, FILES, MNIST, Dataset
from probjax.data._download import download_idx
from probjax.data._idx import idx_sha256, read_idx
from probjax.data._locate import (
    cache_folder,
    idx_files,
    is_file,
    places_of_other_tools,
    places_under,
)
from probjax.data._splits import Split, read_splits


def fashion_mnist(
    root: str | os.PathLike[str] | None = None,
    *,
    download: bool = True,
    progress: bool = True,
    mirror: str | None = None,
) -> tuple[Split, Split]:
    """Loads Fashion-MNIST, pictures of clothes in ten classes (Xiao, Rasul and Vollgraf 2017).

    Args:
        root: A folder that holds the files, directly or as torchvision, Keras or Kaggle lay them
            out, or a Keras ``.npz`` archive. By default: the cache (``$PROBJAX_DATA``, or else
            ``probjax`` in ``$XDG_CACHE_HOME`` or ``~/.cache``), then Debian's and Keras's folders.
        download: Whether to download files that are not found, into `root` or the cache.
        progress: Whether a download shows a progress bar.
        mirror: The URL of a folder with the four ``.gz`` files, to use in place of the defaults.

    Returns:
        ``(x, y), (x_test, y_test)``. Images are float32 in [0, 1], shaped ``(N, 28, 28, 1)``.
        Labels are int32, shaped ``(N,)``.

    Raises:
        FileNotFoundError: Files are missing and are not to be downloaded.
        OSError: A download failed.
        ValueError: A file is damaged, or belongs to the other data set.
    """
    return _load(FASHION_MNIST, root, download, progress, mirror)


def mnist(
    root: str | os.PathLike[str] | None = None,
    *,
    download: bool = True,
    progress: bool = True,
    mirror: str | None = None,
) -> tuple[Split, Split]:
    """Loads MNIST, pictures of handwritten digits (LeCun and others 1998).

    Args:
        root, download, progress, mirror: As in `fashion_mnist`.

    Returns:
        ``(x, y), (x_test, y_test)``, with the shapes and types of `fashion_mnist`.
    """
    return _load(MNIST, root, download, progress, mirror)


def _load(
    dataset: Dataset,
    root: str | os.PathLike[str] | None,
    download: bool,
    progress: bool,
    mirror: str | None,
) -> tuple[Split, Split]:
    if not isinstance(root, str | os.PathLike | None):
        raise TypeError(f"root must be a path or None, got {root!r}")
    if mirror is not None and not str(mirror).startswith(("http://", "https://", "file://")):
        raise ValueError(f"mirror must be an http://, https:// or file:// URL, got {mirror!r}")

    home = cache_folder() if root is None else Path(root).expanduser()
    places = places_under(home, dataset)
    elsewhere = places_of_other_tools(dataset) if root is None else []
    for place in places + elsewhere:
        is_archive = is_file(place) and (place == home or place.suffix == ".npz")
        if is_archive or len(idx_files(place)) == len(FILES):
            return read_splits(place, dataset)

    folder = next((place for place in places if idx_files(place)), places[0])
    present = idx_files(folder)
    missing = [name for name in FILES if name not in present]
    checksums = dict(zip(FILES, dataset.sha256, strict=True))
    # An interrupted download is resumed, but a user's own files are not mixed with published ones.
    published = (idx_sha256(read_idx(path)) == checksums[name] for name, path in present.items())
    if present and not (download and all(published)):
        raise FileNotFoundError(
            f"{folder} holds only part of {dataset.title}: it lacks {', '.join(missing)}. "
            "Add what it lacks, or pass an empty folder as root to download to."
        )
    if not download:
        raise FileNotFoundError(
            f"{dataset.title} was not found in {', '.join(map(str, [home, *elsewhere]))}. Pass "
            f"download=True, or a root that holds {', '.join(FILES)} (gzipped or not)."
        )
    mirrors = dataset.mirrors if mirror is None else [mirror]
    for name in missing:
        try:
            download_idx(folder / f"{name}.gz", mirrors, sha256=checksums[name], progress=progress)
        except OSError as error:
            raise OSError(
                f"could not download {name}.gz of {dataset.title} to {folder} ({error}). Try "
                "again, pass another mirror or root, or copy the four files into that folder "
                "yourself."
            ) from None
    return read_splits(folder, dataset)
