"""From four stored arrays to checked training and test splits."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from probjax.data._catalog import FASHION_MNIST, FILES, MNIST, Dataset
from probjax.data._idx import idx_sha256, read_idx
from probjax.data._locate import idx_files, is_file, is_named_after

Split = tuple[np.ndarray, np.ndarray]

_NPZ_KEYS = ("x_train", "y_train", "x_test", "y_test")


class _Stored(NamedTuple):
    source: str  # For error messages.
    array: np.ndarray


def read_splits(place: Path, dataset: Dataset) -> tuple[Split, Split]:
    """Reads `dataset` from a Keras archive, or from a folder with all four IDX files."""
    stored = _read_npz(place) if is_file(place) else _read_folder(place)
    train, test = stored[:2], stored[2:]
    _check_split(*train)
    _check_split(*test)
    _check_identity(place, stored, dataset)
    return _convert(*train), _convert(*test)


def _read_folder(folder: Path) -> list[_Stored]:
    paths = idx_files(folder)
    return [_Stored(str(paths[name]), read_idx(paths[name])) for name in FILES]


def _read_npz(path: Path) -> list[_Stored]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return [_Stored(f"{key} in {path}", archive[key]) for key in _NPZ_KEYS]
    except (EOFError, KeyError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} must be an .npz archive of {', '.join(_NPZ_KEYS)}, but reading it failed: "
            f"{error}. Download or copy it again, or pass a folder of IDX files as root."
        ) from None


def _check_split(images: _Stored, labels: _Stored) -> None:
    x, y = images.array, labels.array
    remedy = "Replace the wrong file, or read other IDX data with read_idx."
    if x.dtype != np.uint8 or x.shape[1:] != (28, 28):
        raise ValueError(
            f"{images.source} must hold uint8 images of shape (N, 28, 28), "
            f"got {x.dtype} of shape {x.shape}. {remedy}"
        )
    if y.dtype.kind not in "iu" or y.ndim != 1:
        raise ValueError(
            f"{labels.source} must hold integer labels of shape (N,), "
            f"got {y.dtype} of shape {y.shape}. {remedy}"
        )
    if len(x) != len(y):
        raise ValueError(
            f"every image must have one label, but {images.source} has {len(x)} images "
            f"and {labels.source} has {len(y)} labels. {remedy}"
        )
    if (bad := np.flatnonzero((y < 0) | (y > 9))).size:
        raise ValueError(
            f"{labels.source} must hold labels from 0 to 9, "
            f"got {y[bad[0]]} at index {bad[0]}. {remedy}"
        )


def _check_identity(place: Path, stored: Sequence[_Stored], dataset: Dataset) -> None:
    """MNIST and Fashion-MNIST share file names and shapes, so a mix-up shows nowhere else."""
    other = FASHION_MNIST if dataset == MNIST else MNIST
    contents = [_recognise(item.array) for item in stored]
    if other in contents:
        raise ValueError(
            f"{stored[contents.index(other)].source} is from {other.title}, not {dataset.title}. "
            f"Pass a root that holds {dataset.title}, or an empty folder to download it to."
        )
    if dataset not in contents and is_named_after(place, other):
        raise ValueError(
            f"{place} is named after {other.title}, and nothing in it is recognisably "
            f"{dataset.title}. Pass another root, or rename it if it does hold {dataset.title}."
        )


def _recognise(array: np.ndarray) -> Dataset | None:
    known = (MNIST, FASHION_MNIST)
    if array.ndim == 1:
        return next((d for d in known if tuple(array[:10].tolist()) in d.first_labels), None)
    digest = idx_sha256(array)
    return next((d for d in known if digest in d.sha256), None)


def _convert(images: _Stored, labels: _Stored) -> Split:
    return np.divide(images.array[..., None], 255, dtype=np.float32), labels.array.astype(np.int32)
