"""Reads the columns of a table as numbers and category codes, and names one that is neither."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from sklearn.preprocessing import OrdinalEncoder

_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")
_FEW_CATEGORIES = 10  # More, if they read as numbers, are likely to be numbers held as text.
_CATEGORY = pd.CategoricalDtype.type  # Also that of Arrow's dictionary encoding.


class Columns:
    """What the training rows say about each column.

    Attributes:
        encoders: By position, for the columns of categories. A missing value is one more category.
        empty: The positions of the columns with no value, of which nothing can be learned.
    """

    def __init__(self, table: pd.DataFrame, caller: str) -> None:
        self.caller = caller
        self.empty = set(np.flatnonzero(table.isna().all()))
        self.encoders = {
            i: OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1).fit(_cells(c))
            for i, c in self._in_use(table)
            if self._holds_categories(c)
        }

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        """``table`` as floats: NaN for a missing value, and -1 for a category that is new."""
        values = np.full(table.shape, np.nan)
        for i, column in self._in_use(table):
            values[:, i] = self._codes(column, i) if i in self.encoders else self._numbers(column)
        return values

    def _in_use(self, table: pd.DataFrame) -> Iterator[tuple[int, pd.Series]]:
        for i, (_, column) in enumerate(table.items()):
            if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.type is _CATEGORY:
                column = column.astype(object).astype("category")
            if i not in self.empty:
                yield i, column

    def _holds_categories(self, column: pd.Series) -> bool:
        if self._kind(column) == "numbers":
            return isinstance(column.dtype, pd.CategoricalDtype)
        distinct = pd.Series(column.dropna().unique(), dtype=object)
        is_number = pd.to_numeric(distinct, errors="coerce").notna()
        is_declared = isinstance(column.dtype, pd.CategoricalDtype)
        if not is_declared and is_number.sum() > max(_FEW_CATEGORIES, len(distinct) / 2):
            raise ValueError(
                f"{self._subject(column)} must hold numbers or categories, got numbers as text, "
                f"such as {[*distinct[is_number][:2], *distinct[~is_number][:2]]}. Convert it with "
                'pandas.to_numeric(errors="coerce"), or with astype("category") if they are codes'
            )
        return True

    def _kind(self, column: pd.Series) -> str:
        values = column.dropna()
        if isinstance(values.dtype, pd.CategoricalDtype):
            values = _plain_categories(values)
        kind = infer_dtype(values) if len(values) else "empty"
        if kind in _NUMBERS or kind == "string":
            return "text" if kind == "string" else "numbers"
        examples = list({type(value): value for value in values}.values())
        raise TypeError(
            f"{self._subject(column)} must hold only strings or only numbers, got {kind} values "
            f"such as {examples[:3]}. Each argument must be a string or a number: turn a date into "
            "a number of days, and a list into several columns"
        )

    def _numbers(self, column: pd.Series) -> np.ndarray:
        if self._kind(column) == "text":
            raise ValueError(
                f"{self._subject(column)} must hold numbers, as it did in fit, "
                f"got text such as {column.dropna().iloc[0]!r}"
            )
        values = column.to_numpy(float, na_value=np.nan)
        if (is_infinite := np.isinf(values)).any():
            row = is_infinite.argmax()
            raise ValueError(
                f"{self._subject(column)} must hold finite or missing values, "
                f"got {values[row]} in row {column.index.tolist()[row]!r}"
            )
        return values

    def _codes(self, column: pd.Series, position: int) -> np.ndarray:
        encoder = self.encoders[position]
        kind, known = self._kind(column), self._kind(pd.Series(encoder.categories_[0]))
        if kind != known and column.notna().any():
            raise ValueError(
                f"{self._subject(column)} must hold {known}, as it did in fit, "
                f"got {kind} such as {column.dropna().tolist()[0]!r}"
            )
        return np.asarray(encoder.transform(_cells(column)))[:, 0]

    def _subject(self, column: pd.Series) -> str:
        return f"{self.caller}: column {column.name!r} of X"


def _plain_categories(column: pd.Series) -> pd.Series:
    """Numbers as they are, and all else by its name, such as the intervals of ``pandas.cut``."""
    values = column.astype(object)
    is_numeric = infer_dtype(column.cat.categories) in _NUMBERS
    return values if is_numeric else values.map(str, na_action="ignore").astype(object)


def _cells(column: Any) -> np.ndarray:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = _plain_categories(column)
    return column.astype(object).to_numpy(object, na_value=np.nan)[:, None]
