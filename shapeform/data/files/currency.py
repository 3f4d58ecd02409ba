"""Currency amounts, such as ``$7,717.48``, ``-€5``, ``($12.00)`` and ``3,50 €``."""

import re

import pandas as pd

from shapeform.data.factors import CURRENCY_SYMBOL
from shapeform.errors import DataError

_SYMBOL = rf"\s*({CURRENCY_SYMBOL})\s*"
_AMOUNT = re.compile(rf"[-+(]?{_SYMBOL}[-+(]?[.,]?\d.*|[-+(]?[.,]?\d.*?{_SYMBOL}\)?")


def remove_symbols(text: pd.Series) -> pd.Series:
    """Return ``text`` without currency symbols. An amount in parentheses gets a minus sign."""
    replacements = {
        value: re.sub(r"^\((.*)\)$", r"-\1", re.sub(_SYMBOL, "", value, count=1))
        for value in text.dropna().unique()
        if _AMOUNT.fullmatch(value)
    }
    return text.map(lambda value: replacements.get(value, value)) if replacements else text


def check_single_symbol(text: pd.Series) -> None:
    """Raise ``DataError`` unless every amount in ``text`` has the same currency symbol."""
    symbols = text.str.extract(_SYMBOL, expand=False).fillna("").drop_duplicates()
    if len(symbols) > 1:
        first, second = (f"{text[row]!r} in row {row}" for row in symbols.index[:2])
        raise DataError(
            f"{text.name} holds {first} and {second}; give every amount the same currency "
            f"symbol, or write C({text.name}) if these are categories"
        )
