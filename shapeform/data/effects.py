"""Levels of fixed and random effects: one per observed combination of factor levels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data import factors
from shapeform.data.dates import ColumnType
from shapeform.data.expressions import Evaluator
from shapeform.data.factors import Level, LevelIndex
from shapeform.errors import DataError
from shapeform.formula.graph import Product, Random, format_product
from shapeform.formula.nodes import get_function_name

MAX_SECONDARY_LEVELS = 10_000  # levels outside the largest factor, which form a dense matrix
MAX_MIXED_LEVELS = 5_000  # lower, since each REML iteration factorizes that matrix


@dataclass(frozen=True)
class Effect:
    """Each factor's ``levels``, and the observed ``combinations`` as mixed-radix integers."""

    levels: tuple[list[Level], ...]
    combinations: Array

    @classmethod
    def from_training(cls, product: Product, evaluator: Evaluator) -> "Effect":
        """Learn the levels of the factors in ``product`` from the rows in ``evaluator``."""
        levels = tuple(factors.learn_levels(evaluator.evaluate_factor(node)) for node in product)
        if math.prod(map(len, levels)) > 2**62:
            raise DataError(f"the fixed effects {format_product(product)} cross too many levels")
        if len(levels) == 1:  # each level occurs
            return cls(levels, np.arange(len(levels[0])))
        keys = _combine_codes(list(map(LevelIndex, levels)), product, evaluator, "raise")
        return cls(levels, np.sort(pd.unique(keys)))

    @cached_property
    def _level_indexes(self) -> list[LevelIndex]:
        return list(map(LevelIndex, self.levels))

    @cached_property
    def _combination_index(self) -> pd.Index | None:
        """The lookup of ``combinations``, or None if each combination equals its position."""
        is_identity = np.array_equal(self.combinations, range(len(self.levels[0])))
        return None if is_identity and len(self.levels) == 1 else pd.Index(self.combinations)

    def encode(
        self, product: Product, evaluator: Evaluator, unseen: str, imputes_mode: bool = True
    ) -> Array:
        """Return each row's index in ``combinations``, or -1 where ``unseen`` allows a new one.

        See `Evaluator.encode_factor` for ``imputes_mode``.
        """
        keys = _combine_codes(self._level_indexes, product, evaluator, unseen, imputes_mode)
        if self._combination_index is None:
            return keys
        indices = self._combination_index.get_indexer(keys)
        is_unseen = indices < 0
        if unseen == "raise" and is_unseen.any():
            raise DataError(
                f"{format_product(product)} has an unseen combination in "
                f"{evaluator.table.describe_rows(is_unseen)}. Use unseen='nan' or unseen='average'"
            )
        return indices

    def get_labels(self, types: list[ColumnType]) -> list[Any]:
        """Return each factor's level in each combination, decoded by its entry in ``types``."""
        codes = np.unravel_index(self.combinations, list(map(len, self.levels)))
        return [
            column_type.decode_levels([levels[index] for index in indices])
            for column_type, levels, indices in zip(types, self.levels, codes)
        ]


def find_droppable_rows(
    products: tuple[Product, ...], evaluator: Evaluator, boundary_sign: Array
) -> tuple[Array, Array]:
    """Return the masks ``(row_count,)`` of singletons and of separated rows of the fixed effects
    ``products``. Such rows inform only their own effects.

    Dropping rows can create more of both, so this iterates to a fixed point.
    """
    codes = [Effect.from_training(p, evaluator).encode(p, evaluator, "raise") for p in products]
    singleton, separated = np.zeros((2, len(evaluator.table)), dtype=bool)
    while True:
        separated |= find_separated_rows(codes, boundary_sign, ~singleton & ~separated)
        kept = ~singleton & ~separated
        new = kept & np.logical_or.reduce([np.bincount(ids, kept)[ids] == 1 for ids in codes])
        if not new.any():
            return singleton, separated
        singleton |= new


def find_separated_rows(codes: list[Array], boundary_sign: Array, mask: Array) -> Array:
    """Return the rows of ``mask`` in levels of ``codes`` whose effects would diverge.

    ``boundary_sign`` ``(row_count,)`` is 1 or -1 for a response, such as a zero count, that is
    fitted exactly only at that infinity.
    """
    kept, count = mask.copy(), -1
    while boundary_sign.any() and count != (count := kept.sum()):
        for ids in codes:
            kept &= (np.abs(np.bincount(ids, kept * boundary_sign)) < np.bincount(ids, kept))[ids]
    return mask & ~kept


def check_size(effects: tuple[Effect, ...]) -> None:
    """Raise if ``effects`` have too many levels outside the largest factor."""
    secondary = sum(sorted(len(effect.combinations) for effect in effects)[:-1])
    if secondary > MAX_SECONDARY_LEVELS:
        raise DataError(
            f"beside the largest, the fixed effects have {secondary:,} levels; "
            f"the limit is {MAX_SECONDARY_LEVELS:,}"
        )


def check_random(
    terms: Iterable[Random], random: tuple[Effect, ...], fixed: tuple[Effect, ...]
) -> None:
    """Raise if a ``random`` effect has one level or crosses a continuous variable, or if they and
    ``fixed`` have too many levels. A level counts once for its intercept and once per slope.
    """
    sizes = [len(effect.combinations) for effect in fixed]
    for term, effect in zip(terms, random):
        if len(effect.combinations) < 2:
            raise DataError(f"{term.label} has only one level in the training rows; remove it")
        for node, levels in zip(term.product, effect.levels):
            others = tuple(other for other in term.product if other != node)
            is_fractional = any(isinstance(level, float) and level % 1 > 0 for level in levels)
            if others and is_fractional and get_function_name(node) not in ("C", "factor"):
                raise DataError(
                    f"{term.label} would treat each value of the continuous {node} as a level. For "
                    f"random slopes write re({format_product(others)}; {node}); for levels, C({node})"
                )
        sizes.append(len(effect.combinations) * (1 + len(term.slopes)))
    secondary = sum(sorted(sizes)[:-1])
    if random and secondary > MAX_MIXED_LEVELS:
        raise DataError(
            f"beside the largest, the random and fixed effects have {secondary:,} levels; with re() "
            f"the limit is {MAX_MIXED_LEVELS:,}"
        )


def _combine_codes(
    indexes: list[LevelIndex],
    product: Product,
    evaluator: Evaluator,
    unseen: str,
    imputes_mode: bool = True,
) -> Array:
    keys = evaluator.encode_factor(product[0], indexes[0], unseen, imputes_mode=imputes_mode)
    for position in range(1, len(product)):
        node, index = product[position], indexes[position]
        codes = evaluator.encode_factor(node, index, unseen, imputes_mode=imputes_mode)
        keys = np.where((codes < 0) | (keys < 0), -1, keys * len(index.levels) + codes)
    return keys
