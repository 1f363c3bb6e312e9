"""Downloads that arrive whole and verified, or not at all."""

import http.client
import urllib.request
import uuid
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from probjax.data._idx import idx_sha256, parse_idx

_TIMEOUT_SECONDS = 15.0
_MAX_BYTES = 64 << 20  # Above any file we ask for; stops a wrong URL from filling the disk.


def download_idx(path: Path, mirrors: Sequence[str], *, sha256: str, progress: bool) -> None:
    """Saves the IDX file `path.name` from the first mirror whose copy has this checksum, unpacked.

    If no mirror delivers, this raises `OSError`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, so the rename is atomic; unique, so processes can share a cache.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    failures = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{path.name}"
        try:
            _fetch(url, partial, label=path.name, progress=progress)
            if (found := idx_sha256(parse_idx(partial))) != sha256:
                raise ValueError(f"its SHA-256 checksum, unpacked, must be {sha256}, got {found}")
            partial.replace(path)
            return
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{url}: {error}")
        finally:
            partial.unlink(missing_ok=True)
    raise OSError("; ".join(failures))


def _fetch(url: str, path: Path, *, label: str, progress: bool) -> None:
    with (
        path.open("wb") as file,
        urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        tqdm(
            desc=label,
            total=int(response.headers.get("Content-Length", 0)) or None,
            unit="B",
            unit_scale=True,
            disable=not progress,
        ) as bar,
    ):
        while piece := response.read(1 << 16):
            file.write(piece)
            bar.update(len(piece))
            if file.tell() > _MAX_BYTES:
                raise ValueError(f"the file must be at most {_MAX_BYTES:,} bytes, got more")
