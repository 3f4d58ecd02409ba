"""One step of performance iteration for a product term alone, on a single-precision Gram matrix."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse.csgraph import connected_components

from shapeform.arrays import TINY, Array
from shapeform.linalg.product_matrix import ProductMatrix
from shapeform.selection.interactions import MAX_CORRELATION
from shapeform.selection.products.gram import CachedGram, solve_with_jitter
from shapeform.selection.reml import NoiseModel, RemlResult, estimate_variances
from shapeform.solvers.qp.quadratic_program import QuadraticProgram
from shapeform.terms.products import ProductPrior
from shapeform.terms.products.features import Pool

_MIN_VARIANCE = 1e-4  # relative to that of the response's mean, so a component can still recover


@dataclass(frozen=True)
class RidgeFit:
    """The fit of ``prior``, with the ``edf`` of each column but the constant.

    ``coefficients`` and ``gram`` include the constant. A row of weight one has ``noise_variance``.
    """

    prior: ProductPrior
    gram: Array
    coefficients: Array
    edf: Array
    noise_variance: float

    @classmethod
    def from_working_response(
        cls,
        prior: ProductPrior,
        matrix: ProductMatrix,
        cached: CachedGram,
        response: Array,
        noise: NoiseModel,
    ) -> Self:
        """Update the variances of ``prior``, whose basis has ``matrix`` and the ``cached`` Gram
        matrix, on the working ``response`` ``(row_count,)``.
        """
        gram, weights, total = cached.matrix, cached.weights, cached.weights.sum()
        mean = weights @ response / total
        centered = response - mean
        means = gram[0, 1:] / total
        centered_gram = gram[1:, 1:] - np.outer(gram[0, 1:], means)
        diagonal = centered_gram.diagonal().copy()
        no_constraints = np.zeros(len(means), dtype=bool), gram[:0, 1:], means[:0], means[:0] > 0
        rhs, total_ss = matrix.rmatvec(weights * centered)[1:], weights @ centered**2
        noise = replace(noise, min_group_variance=_MIN_VARIANCE / total)
        first, groups = _tie_variances(prior, gram)
        members = np.equal.outer(np.arange(len(first)), groups)
        loadings, variances = members @ prior.loadings, members @ prior.variances / members.sum(1)

        def run_reml(jitter: Array) -> RemlResult:
            np.fill_diagonal(centered_gram, diagonal + jitter)
            qp = QuadraticProgram(centered_gram, rhs, total_ss, *no_constraints)
            return estimate_variances(qp, loadings, variances, noise, pools=prior.pools[first])

        reml = solve_with_jitter(run_reml, gram[1:, 1:], np.float32)
        coefficients = np.append(mean - means @ reml.x, reml.x)
        prior = prior.with_variances(reml.variances[groups])
        return cls(prior, gram, coefficients, reml.edf.clip(0), max(reml.noise_variance, TINY))

    def split_by_component(self, values: Array) -> list[Array]:
        """Split ``values``, one for each column but the constant."""
        return [values[span.start - 1 : span.stop - 1] for span in self.prior.basis.spans]

    def select_columns(self, mask: Array) -> Self:
        """Return the fit with only the constant and the columns in ``mask``, not refitted."""
        pairs = zip(self.prior.parts, self.split_by_component(mask))
        parts = tuple(part.select_columns(kept) for part, kept in pairs)
        kept = np.append(True, mask)
        return replace(
            self,
            prior=replace(self.prior, parts=parts),
            gram=self.gram[np.ix_(kept, kept)],
            coefficients=self.coefficients[kept],
            edf=self.edf[mask],
        )


def find_collinear_components(prior: ProductPrior, gram: Array) -> Array:
    """Return the mask ``(component_count, component_count)`` of the pairs of main effects whose
    ranks are collinear, given the ``gram`` matrix of the basis of ``prior``.
    """
    first = [span.start for span in prior.basis.spans]  # a number's first column is its rank slope
    covariance = gram[np.ix_(first, first)] - np.outer(gram[0, first], gram[0, first]) / gram[0, 0]
    variances = covariance.diagonal()
    is_number = np.array([Pool.RANK_SLOPE in part.pools for part in prior.parts], dtype=bool)
    is_collinear = covariance**2 > MAX_CORRELATION**2 * np.outer(variances, variances)
    return np.asarray(is_collinear & np.outer(is_number, is_number))


def _tie_variances(prior: ProductPrior, gram: Array) -> tuple[Array, Array]:
    """Return the index of the first of each group of tied variances, and each variance's group.

    The likelihood identifies only the sum of collinear main effects' variances, and the heavy-tailed
    hyperprior would give nearly all of it to an arbitrary one.
    """
    _, labels = connected_components(find_collinear_components(prior, gram), directed=False)
    keys = len(Pool) * np.repeat(labels, [len(part.pools) for part in prior.parts]) + prior.pools
    return np.unique(keys, return_index=True, return_inverse=True)[1:]
