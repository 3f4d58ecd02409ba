"""The score test that a random term has zero variance (Lin, 1997), by a wild bootstrap.

The statistic is the sum of the levels' squared score sums over the sum of the rows' squared scores,
which is about one without random effects. Each draw flips the signs of the null model's residuals,
adds new effects of its other random terms, and is residualized again.
"""

from itertools import compress

import numpy as np
from scipy import sparse

from shapeform.arrays import TINY, Array
from shapeform.errors import DataError
from shapeform.inference.covariance.sandwich import inflate_residuals
from shapeform.inference.hypotheses.score_tests import TestResult
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.inference.working_model import is_nested_in_clusters
from shapeform.linalg.design_matrix import iter_chunks
from shapeform.program.linear_blocks import RandomEffects

_DRAW_COUNT = 999
_TIE_RTOL = 1e-9


def run_variance_test(
    null: PenalizedRegression, tested: RandomEffects, hypothesis: str, seed: int
) -> TestResult:
    """Test that ``null`` does not lack the effects ``tested``, which have a row for each row."""
    working, sample, others = null.working, null.working.sample, null.working.random
    is_nested = any(is_nested_in_clusters(codes, sample) for codes in tested.codes.T)
    if is_nested or sample.second_clusters is not None:
        raise DataError(
            f"a random term cannot be tested under cluster={sample.cluster_name!r}, which already "
            "allows for correlation within its levels; fit the model without cluster="
        )
    dummies = tested.indicators
    squared_norms, sqrt_weights = dummies.power(2).sum(axis=1), np.sqrt(null.weights)[:, None]

    def compute_statistics(residuals: Array) -> Array:
        scores = sqrt_weights * residuals
        total = np.maximum(squared_norms @ scores**2, TINY)
        return np.asarray(((dummies.T @ scores) ** 2).sum(axis=0) / total)

    statistic, exceedance_count = compute_statistics(null.residual[:, None]).item(), 0
    rng, units = np.random.default_rng(seed), sample.cluster_index
    noise = inflate_residuals(null, 0.5)[:, None] / sqrt_weights
    for chunk in iter_chunks(_DRAW_COUNT, len(sample)):
        count = len(range(_DRAW_COUNT)[chunk])
        draws = (
            noise * (2 * rng.integers(2, size=(units.max() + 1, count), dtype=np.int8) - 1)[units]
        )
        if others:
            variances = null.noise_variance * working.total_weight / others.penalties
            std = np.repeat(np.sqrt(variances), others.level_counts)[:, None]
            effects = std * rng.standard_normal((len(std), count))
            draws += (others.indicators @ effects)[sample.pattern_index]
        statistics = compute_statistics(sqrt_weights * _residualize_rows(null, draws))
        exceedance_count += int(np.sum(statistics >= statistic * (1 - _TIE_RTOL)))
    pvalue = (1 + exceedance_count) / (1 + _DRAW_COUNT)
    return TestResult(hypothesis, "variance ratio", statistic, pvalue)


def _residualize_rows(null: PenalizedRegression, values: Array) -> Array:
    """Return the residuals on ``null`` of ``values`` ``(row_count, count)``."""
    index = null.pattern_index
    shares = null.weights / np.bincount(index, null.weights)[index]
    means = sparse.csr_array((shares, (index, np.arange(len(index))))) @ values
    return np.asarray(values - (means - null.design.residualize(means))[index])


def select_factors(random: RandomEffects, mask: Array) -> RandomEffects:
    """Return the factors of ``random`` in ``mask`` ``(factor_count,)``."""
    return RandomEffects(
        random.codes[:, mask],
        tuple(compress(random.level_counts, mask)),
        random.penalties[mask],
        None if random.axes is None else random.axes[np.ix_(mask, mask)],
        None if random.prior_groups is None else random.prior_groups[mask],
        values=None if random.values is None else random.values[:, mask],
        widths=tuple(int(mask[block].sum()) for block in random.blocks if mask[block].any()),
    )
