"""What a checkpoint records of a run's data, and how other data is told from it."""

import dataclasses
from typing import Any

import jax

from probjax._devices import Placement
from probjax._storage import differing_setting, settings_of
from probjax.data import Arrays, Digest, Stream


class DataRecord:
    """Covers all the rows of arrays, lists and loaders, and those read of any other iterable."""

    def __init__(self, source: Arrays | Stream, name: str, placement: Placement) -> None:
        self._source, self._name, self._placement = source, name, placement
        self._settings = settings_of(source.settings, of_run=True)
        self._first = self._digest = source.digest(1)
        if isinstance(source, Stream):
            source.keep_digests()

    def record(self, batches: int | None) -> dict[str, Any]:
        """As plain values, once ``batches`` of the first pass have been used, or all."""
        if not self._source.is_held:
            now = self._source.digest(batches)
            self._digest = now if now.batches >= self._digest.batches else self._digest
        own = {"first": dataclasses.asdict(self._first), "read": dataclasses.asdict(self._digest)}
        return {"settings": self._settings, "parts": self._from_parts(own)}

    def difference(self, saved: dict[str, Any], to_rounding: bool, may_seek: bool) -> str | None:
        """What differs from a ``record``. An iterable is read again to tell, unless it seeks."""
        source, name = self._source, self._name
        read = [Digest(**part["read"]) for part in saved["parts"]]
        is_whole = all(digest.is_whole for digest in read)
        if len(read) != source.parts:
            is_known = source.is_held and is_whole
            is_other = is_known and not Digest.have_same_rows(read, self._of_parts(self._digest))
            return f"its {name} has other rows" if is_other else None
        if source.is_held:
            other = differing_setting(saved["settings"], self._settings)
            other = other and f"its {name} is made into other batches: {other}"
            return self._other_values(read, self._digest, to_rounding) or other
        assert isinstance(source, Stream)
        own = read[jax.process_index() % len(read)]
        if may_seek and source.can_seek:
            first = [Digest(**part["first"]) for part in saved["parts"]]
            other = self._other_values(first, self._first, to_rounding)
            self._digest = self._digest if other else own
            return other
        source.read_again(None if own.is_whole else own.batches)
        self._digest = source.digest(None)
        # Once all its rows are known, an iterable may shuffle them as it likes.
        if is_whole and Digest.have_same_rows(read, self._of_parts(self._digest)):
            return None
        return self._other_values(read, self._digest, to_rounding)

    def _other_values(self, saved: list[Digest], own: Digest, to_rounding: bool) -> str | None:
        for there, here in zip(saved, self._of_parts(own), strict=True):
            if (array := there.differing_array(here, to_rounding)) is not None:
                return f"its {self._name}{array} has other values, or has them in another order"
        return None

    def _of_parts(self, own: Digest) -> list[Digest]:
        return [Digest(**part) for part in self._from_parts(dataclasses.asdict(own))]

    def _from_parts(self, value: Any) -> list[Any]:
        return self._placement.from_all(value) if self._source.parts > 1 else [value]
