"""Where we, and other tools, keep data sets on disk."""

import os
from pathlib import Path

from probjax.data._catalog import FILES, Dataset

_DEBIAN = Path("/usr/share/datasets")


def cache_folder() -> Path:
    return (
        _from_environment("PROBJAX_DATA")
        or (_from_environment("XDG_CACHE_HOME") or Path.home() / ".cache") / "probjax"
    )


def places_under(root: Path, dataset: Dataset) -> list[Path]:
    """Folders and archives that may hold `dataset`. Those named after it come first."""
    named = [
        place
        for parent in (root, root / "datasets")
        for name in dataset.folders
        for place in (parent / name, parent / name / "raw", parent / f"{name}.npz")
    ]
    return [*named, root, root / "raw"]


def places_of_other_tools(dataset: Dataset) -> list[Path]:
    name = dataset.folders[0]
    keras = (_from_environment("KERAS_HOME") or Path.home() / ".keras") / "datasets"
    return [_DEBIAN / name, keras / name, keras / f"{name}.npz"]


def idx_files(folder: Path) -> dict[str, Path]:
    """Those of the four `FILES` that `folder` holds, however they are spelled."""
    found = {}
    for name in FILES:
        spellings = [
            stem + end for stem in (name, name.replace("-idx", ".idx")) for end in ("", ".gz")
        ]
        paths = [folder / spelling for spelling in spellings]
        # Kaggle's archives unpack each file into a folder with the file's name.
        paths += [path / spelling for path in paths for spelling in spellings]
        if present := [path for path in paths if is_file(path)]:
            found[name] = present[0]
    return found


def is_file(path: Path) -> bool:
    # Unlike Path's methods, these pass over a folder that we may not read. A broken link counts,
    # so that it is reported and not downloaded over.
    return os.path.lexists(path) and not os.path.isdir(path)  # noqa: PTH112


def is_named_after(place: Path, dataset: Dataset) -> bool:
    place = Path(os.path.abspath(place))  # noqa: PTH100  (`resolve` would drop a link's name.)
    name = place.parent.name if place.name == "raw" else place.name
    return name.removesuffix(".npz") in dataset.folders


def _from_environment(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser() if value else None
