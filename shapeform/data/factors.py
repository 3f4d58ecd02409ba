"""Learn the levels of categorical values, and encode new values against them."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data import dates
from shapeform.data.frames import Table, Values
from shapeform.errors import DataError, InvalidRowsError, format_list

Level = dates.Level

UNSEEN, UNDEFINED = -1, -2  # the codes of a new level, and of a missing value that is not imputed
_MAX_UNFACTORIZED_ROWS = 200  # up to this count, a dict lookup per row is faster than pandas

# A dollar sign with an optional country prefix (R$), or another Unicode currency symbol.
CURRENCY_SYMBOL = "(?:[A-Z]{0,2}[$]|[\u00a2-\u00a5\u0e3f\u20a0-\u20c0])"
_FORMATTED_NUMBER = (
    rf"\s*[-+(]?{CURRENCY_SYMBOL}?\s?[-(]?\d[\d.,' \u00a0\u202f]*"
    rf"\s?(?:[-%]|{CURRENCY_SYMBOL})?\)?\s*"
)
_DATE_OR_SCIENTIFIC = r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}.*|[-+]?[\d.,]+[eE][-+]?\d+"
_NUMBER_LIKE = re.compile(f"{_FORMATTED_NUMBER}|{_DATE_OR_SCIENTIFIC}")


def learn_levels(values: Values) -> list[Level]:
    """Return the levels that occur in ``values``: in category order, or else sorted."""
    values = pd.Categorical(values)
    used = np.bincount(values.codes[values.codes >= 0], minlength=len(values.categories)) > 0
    return _to_levels(values.categories[used])


class LevelIndex:
    """A lookup of each of ``levels`` by value, which gives its position as its code."""

    def __init__(self, levels: Sequence[Level]) -> None:
        self.levels = levels
        self._codes = {level: code for code, level in enumerate(levels)}
        # The last dtype that was looked up, and the code of each of its categories.
        self._cache: tuple[pd.CategoricalDtype | None, Array] = (None, np.empty(0))

    def __reduce__(self) -> tuple[type, tuple[Sequence[Level]]]:
        return LevelIndex, (self.levels,)  # the cache has the categories of a user's frame

    def get_code(self, level: Level) -> int:
        """Return the code of ``level``, or ``UNSEEN``."""
        return self._codes.get(level, UNSEEN)

    def get_codes(self, values: Values, missing_code: int = UNDEFINED) -> Array:
        """Return the code of each of ``values``: ``UNSEEN`` for a new level, and ``missing_code``
        for a missing value.
        """
        if isinstance(values, np.ndarray) and len(values) <= _MAX_UNFACTORIZED_ROWS:
            get = self._codes.get
            codes = [missing_code if v != v else get(v, UNSEEN) for v in values.tolist()]
            return np.array(codes, dtype=int)
        values = values if isinstance(values, pd.Categorical) else pd.Categorical(values)
        dtype, category_codes = self._cache
        if dtype is not values.dtype or category_codes[-1] != missing_code:
            levels = _to_levels(values.categories)
            category_codes = np.array([*map(self.get_code, levels), missing_code])
            self._cache = values.dtype, category_codes
        return category_codes.take(values.codes)


def check_defined(label: str, codes: Array, table: Table) -> None:
    """Raise if any of the ``codes`` of the factor ``label`` is ``UNDEFINED``."""
    if (is_undefined := codes == UNDEFINED).any():
        reason, cause = f"{label} has no level", "a value is undefined or outside the breaks"
        raise InvalidRowsError(f"{reason} in {table.describe_rows(is_undefined)}: {cause}", reason)


def build_unseen_error(
    label: str, values: Values, is_unseen: Array, levels: Sequence[Level], table: Table
) -> InvalidRowsError:
    """Return the error for the rows ``is_unseen`` of ``values``, which are not among ``levels``."""
    new_levels = format_list(map(repr, learn_levels(values[is_unseen])))
    reason, known = f"{label} has the unseen level {new_levels}", format_list(map(repr, levels))
    return InvalidRowsError(
        f"{reason} in {table.describe_rows(is_unseen)}; the model knows {known}",
        reason,
        advice="Use unseen='nan' to predict the other rows",
    )


def is_text_identifier(values: Values) -> bool:
    """Return whether ``values``, none of them missing, are unordered text in which no value repeats.

    Text that resembles numbers or dates does not count.
    """
    if not isinstance(values, pd.Categorical) or values.ordered:
        return False
    if values.categories.inferred_type != "string" or np.bincount(values.codes).max() > 1:
        return False
    return 2 * sum(bool(_NUMBER_LIKE.fullmatch(text)) for text in values) < len(values)


def check_mixed_text(label: str, values: pd.Categorical, table: Table) -> None:
    """Raise if ``values`` are mostly numbers or dates but contain some text."""
    if values.categories.dtype.kind != "O" or not len(values.categories):
        return
    texts = np.array(list(map(str, values.categories.tolist())), dtype=object)
    present = values.codes >= 0
    numeric = pd.notna(pd.to_numeric(texts, errors="coerce"))[values.codes] & present
    formatted = np.array([bool(_NUMBER_LIKE.fullmatch(text)) for text in texts])
    number_like = numeric | (formatted[values.codes] & present)
    invalid = present & ~numeric
    if invalid.any() and 2 * number_like.sum() >= present.sum():
        advice = "convert the text to numbers or dates"
        if (invalid & ~number_like).any():
            invalid, advice = invalid & ~number_like, "correct it or mark it as missing"
        first, more = np.argmax(invalid), int(invalid.sum()) - 1
        raise DataError(
            f"{label} looks like numbers or dates, but holds {values[first]!r} in row {table.index[first]}"
            f"{f' (and text in {more:,} more)' * bool(more)}; {advice}, or "
            f"write C({label}) if these are categories"
        )


def check_dropped_text(label: str, values: pd.Categorical) -> None:
    """Raise ``DataError`` if ``values`` is text only because of a row that has been dropped."""
    if values.categories.inferred_type != "string":
        return
    is_text = pd.isna(pd.to_numeric(values.categories.to_numpy(dtype=object), errors="coerce"))
    used_codes = values.codes[values.codes >= 0]
    if is_text.any() and len(used_codes) and not is_text[used_codes].any():
        raise DataError(
            f"{label} must be numeric, but holds {values.categories[is_text][0]!r} in a row that "
            "is otherwise unused; remove that row and convert the column to numbers"
        )


def _to_levels(categories: pd.Index) -> list[Level]:
    return [dates.normalize_level(category) for category in categories.tolist()]
