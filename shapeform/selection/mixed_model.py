"""Penalized least squares with random effects, for variances that change in each REML iteration.

`Absorption` eliminates the effects from Henderson's mixed model equations, and
`PenalizedLeastSquares` solves the rest. A level of total weight 3 under a ridge of 1 subtracts
three quarters of its mean from every other column. Only the constructor and a rotation of random
slopes pass over the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import MAX_SMALL_ENTRIES, Array, Matrix, to_dense
from shapeform.linalg.absorption import Absorption, CrossTables
from shapeform.linalg.design_matrix import DesignMatrix, hstack_columns
from shapeform.linalg.penalized_least_squares import PenalizedLeastSquares
from shapeform.program.linear_blocks import FixedEffects, RandomEffects
from shapeform.solvers.presolve.residual_space import ResidualSpace

# Ridge per eliminated variable, relative to a smooth column's sum of squares. It dominates rounding
# error where the column's penalty is tiny.
_JITTER = 1e-13
_MIN_DENSITY = 0.1  # of the level sums of slopes, above which dense products are faster


@dataclass(frozen=True)
class MixedModelFit:
    """A solution of the mixed model equations, with residual sum of squares ``rss``.

    ``x`` and ``edf`` are per smooth variable. ``effects``, ``factor_edf`` and ``shrinkage_factors``
    are per random factor. ``covariance_factor`` refers to the columns summed by ``absorption``.
    ``reduced_gram`` is `MixedModel.gram` with the effects eliminated.
    """

    x: Array
    edf: Array
    rss: float
    effects: list[Array]
    factor_edf: Array
    shrinkage_factors: list[Array]
    absorption: Absorption
    covariance_factor: Array
    reduced_gram: Array


class MixedModel:
    """Least squares in ``space`` with the ``fixed`` and the ``random`` effects.

    The smooth columns are ``hstack(bases) @ transform``. ``gram`` covers the response, the
    unpenalized columns and the smooth variables, in that order.
    """

    def __init__(
        self,
        space: ResidualSpace,
        fixed: FixedEffects | None,
        random: RandomEffects,
        bases: Sequence[DesignMatrix],
        transform: Array,
    ) -> None:
        factors, fixed_count = random.append_to(fixed), len(fixed.level_counts) if fixed else 0
        self.factors, self.fixed_count, self.fixed, self.random = (
            factors,
            fixed_count,
            fixed,
            random,
        )
        self.rotation = np.eye(len(random.level_counts))  # from the initial axes of ``random``
        sqrt_w, basis = space.residualizer.sqrt_weights, space.residualizer.basis
        unpenalized = basis[:, bool(fixed_count) :]  # fixed effects span the constant
        leading = np.column_stack([space.target, unpenalized]) / sqrt_w[:, None]
        columns, self.unpenalized_count = hstack_columns(leading, *bases), unpenalized.shape[1]
        # From the variables to the columns of ``level_sums``; None is the identity.
        self.transform: Matrix | None = linalg.block_diag(np.eye(leading.shape[1]), transform)
        if self.transform.size > MAX_SMALL_ENTRIES:
            self.transform = sparse.csr_array(self.transform)
        self.gram = self._transform_gram(to_dense(columns.compute_gram(space.weights)))
        sums = columns.compute_cross_product(factors.indicators, space.weights)
        is_dense = sparse.issparse(sums) and sums.size > _MIN_DENSITY * np.prod(sums.shape)
        self.level_sums = to_dense(sums) if is_dense and random.widths else sums
        if not sparse.issparse(self.level_sums):  # sparse sums would fill in
            self.level_sums, self.transform = self.level_sums @ self.transform, None
        self.sqrt_weights, self.tables = sqrt_w, CrossTables(factors, sqrt_w)

    def rotate_axes(self, rotation: Array) -> None:
        """Rotate the columns of the random effects in place, as in `RandomEffects.rotate_axes`."""
        self.level_sums = self.random.rotate_variables(rotation, self.level_sums)
        self.random, self.rotation = self.random.rotate_axes(rotation), self.rotation @ rotation
        self.factors = self.random.append_to(self.fixed)
        self.tables = CrossTables(self.factors, self.sqrt_weights)

    def fit(self, prior_std: Array, variances: Array) -> MixedModelFit:
        """Solve for ``prior_std`` ``(variable_count,)`` and ``variances``
        ``(random_factor_count,)``, both relative to the noise.
        """
        counts, start = self.factors.level_counts, self.unpenalized_count
        ridge = np.repeat(np.append(np.zeros(self.fixed_count), 1 / variances), counts)
        absorption = Absorption(self.factors, self.sqrt_weights, ridge, self.tables)
        sums = absorption.normalize_sums(self.level_sums)
        gram = self.gram - self._transform_gram(absorption.compute_explained_gram(sums))
        problem = self.factor_reduced_gram(gram, prior_std)
        x = problem.solve(gram[0, 1:])
        residual_sums = sums @ self._apply_transform(np.append(1, -x))
        effects = absorption.solve_normal_equations(residual_sums) / absorption.norms
        factor = self._apply_transform(np.vstack([np.zeros(len(x)), problem.covariance_factor]))
        return MixedModelFit(
            x[start:],
            problem.edf[start:],
            float(
                gram[0, 0] - gram[0, 1:] @ x - prior_std**-2 @ x[start:] ** 2 - ridge @ effects**2
            ),
            self._split_random(effects),
            absorption.compute_traces(sums, factor)[self.fixed_count :],
            self._split_random(self.tables.weight_sums / absorption.norms**2),
            absorption,
            factor,
            gram,
        )

    def factor_reduced_gram(self, gram: Array, prior_std: Array) -> PenalizedLeastSquares:
        """Return the problem of a `MixedModelFit.reduced_gram` under ``prior_std``, at a cost that
        does not depend on the level counts.
        """
        penalty = np.append(np.zeros(self.unpenalized_count), prior_std**-2)
        jitter = _JITTER * (len(gram) + len(self.tables.rest)) * self.gram.diagonal()[1:]
        return PenalizedLeastSquares.from_gram(gram[1:, 1:], penalty, jitter * (penalty > 0))

    def compute_level_grams(self, block: slice) -> Array:
        """Return each level's Gram matrix of the random factors ``block``."""
        if self.tables.grams is not None and self.tables.largest == self._shift_block(block):
            return self.tables.grams
        return self.random.compute_block_grams(block, self.sqrt_weights**2)

    def compute_error_covariances(self, fit: MixedModelFit, block: slice) -> Array:
        """Return each level's prediction error covariance ``(level_count, width, width)`` of the
        random factors ``block`` in ``fit``, relative to the noise.
        """
        sums, block = fit.absorption.normalize_sums(self.level_sums), self._shift_block(block)
        return fit.absorption.compute_covariances(sums, fit.covariance_factor, block)

    def _shift_block(self, block: slice) -> slice:
        return slice(block.start + self.fixed_count, block.stop + self.fixed_count)

    def _split_random(self, values: Array) -> list[Array]:
        return self.factors.split_by_factor(values)[self.fixed_count :]

    def _apply_transform(self, values: Array) -> Array:
        return values if self.transform is None else self.transform @ values

    def _transform_gram(self, gram: Array) -> Array:
        if self.transform is None:
            return gram
        transposed = self.transform.T
        return transposed @ (transposed @ gram).T
