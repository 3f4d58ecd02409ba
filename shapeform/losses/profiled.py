"""Losses that profile out nuisance parameters, such as a baseline hazard or class thresholds.

At fixed nuisance parameters such a loss is a sum over rows, with the diagonal information ``W``.
At their optimum its score is also that of the profile likelihood, so a certificate of the least
squares model holds for the joint fit. The profile information is the Schur complement ``W - C``
(Murphy and van der Vaart, 2000). The nuisance parameters absorb the intercept.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array, Matrix
from shapeform.losses.base import Loss

_CHUNK_ENTRIES = 8_000_000  # bounds the dense columns to which a correction is applied at once


def iter_slices(count: int, entries_per_index: int) -> Iterator[slice]:
    """Yield slices of ``range(count)`` that each select a bounded number of entries."""
    step = max(_CHUNK_ENTRIES // entries_per_index, 1)
    return (slice(start, start + step) for start in range(0, count, step))


@dataclass(frozen=True)
class ProfiledLoss(Loss):
    """A subclass defines ``profile`` and both corrections, which need a profiled instance.

    ``y``, ``eta`` and ``weights`` are those given to ``profile``. ``columns`` and the results are
    ``(row_count, column_count)``.
    """

    summary_groups = ("likelihood",)
    absorbs_intercept = True
    dispersion = 1.0
    has_known_variance = True
    has_outcome_intervals = False

    def apply_correction(self, y: Array, eta: Array, weights: Array, columns: Array) -> Array:
        """Return ``C @ columns``."""
        raise NotImplementedError

    def compute_correction_gram(
        self, y: Array, eta: Array, weights: Array, columns: Matrix, transform: Array
    ) -> Array:
        """Return ``Z.T @ C @ Z`` for ``Z = columns @ transform``."""
        chunks = (columns @ transform[:, s] for s in iter_slices(transform.shape[1], len(y)))
        products = [self.apply_correction(y, eta, weights, chunk).T @ columns for chunk in chunks]
        return np.asarray(np.vstack(products) @ transform)

    def project_scores(self, y: Array, eta: Array, weights: Array, columns: Array) -> Array:
        """Return the projection of ``score * columns`` on the nuisance scores, per unit weight."""
        raise NotImplementedError

    def find_diverging_rows(self, y: Array, step: Array, threshold: float) -> Array:
        """The profiled parameters can diverge with ``eta``, so a row at no boundary can too."""
        return np.abs(step) > threshold

    def approximate_intercept(self, y: Array, offset: Array, weights: Array) -> float:
        return self.fit_intercept(y, offset, weights)

    def fit_intercept(self, y: Array, offset: Array, weights: Array) -> float:
        return -float(np.average(offset, weights=weights))


@dataclass(frozen=True)
class GramCorrection:
    """The corrections of a profiled ``loss`` at ``eta``, for working weights that sum to one.

    ``weights`` are the prior weights, and ``working_weights`` those times the curvature.
    """

    loss: ProfiledLoss
    y: Array
    eta: Array
    weights: Array
    working_weights: Array

    @classmethod
    def from_loss(
        cls, loss: Loss, y: Array, eta: Array, weights: Array, working_weights: Array
    ) -> "GramCorrection | None":
        """Return the correction of ``loss``, or None if it profiles out no parameter."""
        if not isinstance(loss, ProfiledLoss):
            return None
        return cls(loss.profile(y, eta, weights), y, eta, weights, working_weights)

    def apply(self, columns: Array) -> Array:
        """Return ``C`` times the centered ``columns`` ``(row_count, ...)``.

        Centering leaves the intercept its diagonal information, so ``W - C`` is invertible.
        """
        total = self.working_weights.sum()
        centered = (columns - self.working_weights @ columns / total).reshape(len(columns), -1)
        product = self.loss.apply_correction(self.y, self.eta, self.weights, centered)
        product /= total
        return product.reshape(columns.shape)

    def compute_gram(self, columns: Matrix, transform: Array) -> Array:
        """Return ``Z.T @ C @ Z`` for the centered ``Z = columns @ transform``, without forming ``Z``.

        ``columns`` is a matrix or a `DesignMatrix` with a row for each row of ``y``.
        """
        total = self.working_weights.sum()
        gram = self.loss.compute_correction_gram(self.y, self.eta, self.weights, columns, transform)
        means = self.working_weights @ columns @ transform / total
        return np.asarray(gram / total - np.outer(means, means))  # as C @ 1 = W @ 1

    def iter_column_chunks(self, column_count: int) -> Iterator[slice]:
        """Yield slices of columns, narrow enough to be dense on all rows."""
        return iter_slices(column_count, len(self.y))

    def project_scores(self, columns: Array) -> Array:
        """Return each row's weighted score in ``columns`` minus its efficient score."""
        projection = self.loss.project_scores(self.y, self.eta, self.weights, columns)
        return np.asarray(projection * self.weights[:, None] / self.working_weights.sum())
