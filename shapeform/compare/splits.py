"""Train/test splits. Each split is a function of the seed and the split index only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapeform.arrays import Array
from shapeform.compare.config import MAX_SPLITS, Resampling
from shapeform.errors import ConfigError


@dataclass(frozen=True)
class Splits(Sequence[tuple[Array, Array]]):
    """``splits[i]`` is the pair of training and test row indices under ``plan``.

    ``group_index`` ``(row_count,)`` numbers the rows, groups or times that are never divided, from
    0 and with times in ascending order.
    """

    plan: Resampling
    group_index: Array
    seed: int

    def __post_init__(self) -> None:
        plan, count = self.plan, self.group_index.max() + 1
        group_noun = f"distinct values of {plan.column or 'the cluster'}"
        noun = "rows" if count == len(self.group_index) else group_noun
        if plan.scheme == "holdout":
            if len(set(plan.train)) < len(plan.train):
                raise ConfigError("resampling.train lists a share twice")
            for fraction in plan.train:
                if not 2 <= (size := round(fraction * count)) < count:
                    raise ConfigError(
                        f"resampling.train = {fraction:g} leaves {size:,} of {count:,} {noun} to "
                        f"train on and {count - size:,} to test on; at least 2 and 1 are needed"
                    )
        elif plan.folds + (plan.scheme == "time") > count:
            raise ConfigError(f"resampling.folds = {plan.folds} is too many for {count:,} {noun}")
        if len(self) > MAX_SPLITS:
            raise ConfigError(f"the study has {len(self):,} splits; the limit is {MAX_SPLITS:,}")

    @property
    def repeats(self) -> int:
        return self.plan.repeats or (20 if self.plan.scheme == "holdout" else 1)

    def __len__(self) -> int:
        plan = self.plan
        return self.repeats * (len(plan.train) if plan.scheme == "holdout" else plan.folds)

    def get_train_fraction(self, split: int) -> float:
        """Return the nominal training fraction of ``split``, by which splits are summarized."""
        if self.plan.scheme == "holdout":
            return self.plan.train[split // self.repeats]
        return 0.5 if self.plan.scheme == "time" else 1 - 1 / self.plan.folds

    def __getitem__(self, split: Any) -> Any:
        if not 0 <= split < len(self):
            raise IndexError(f"there are splits 0 to {len(self) - 1}, not {split}")
        plan, count = self.plan, self.group_index.max() + 1
        if plan.scheme == "time":  # expanding window: train on all earlier blocks of times
            block = self.group_index * (plan.folds + 1) // count
            return np.flatnonzero(block <= split), np.flatnonzero(block == split + 1)
        repeat = split if plan.scheme == "holdout" else split // plan.folds
        order = np.random.default_rng([self.seed, repeat]).permutation(count)[self.group_index]
        if plan.scheme == "holdout":
            is_test = order >= round(self.get_train_fraction(split) * count)
        else:
            is_test = order % plan.folds == split % plan.folds
        return np.flatnonzero(~is_test), np.flatnonzero(is_test)
