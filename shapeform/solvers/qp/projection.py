"""Project points onto a polyhedral cone whose constraints an oracle generates (Kelley, 1960).

The dual of a projection is a nonnegative least squares problem with one variable per constraint, so
after one factorization of the metric an iteration's cost hardly depends on the dimension.
"""

from collections.abc import Callable

import numpy as np

from shapeform.arrays import Array

_SCORE_RTOL = 1e-13  # distance from a cut that is rounding error, relative to the target's norm
_MAX_AGE = 6  # solves for which an inactive cut is kept; dropping it at once causes zigzags
_CUT_ROUND_COUNT = 300  # the result is a warm start, which column generation completes


class ConeProjection:
    """Finds the nearest ``u`` for which ``cut @ factor @ u >= 0`` holds for every cut.

    ``find_cuts`` maps ``factor @ u`` to candidate cuts ``(count, n)``. Each projection starts from
    the cuts of the last.
    """

    def __init__(self, factor: Array, find_cuts: Callable[[Array], Array]) -> None:
        self.factor, self.find_cuts = factor, find_cuts
        self._cuts, self._normals = np.zeros((0, len(factor))), np.zeros((0, factor.shape[1]))
        self._gram, self._ages, self._multipliers = np.zeros((0, 0)), np.zeros(0), np.zeros(0)

    @property
    def active_cuts(self) -> Array:
        """The cuts ``(count, n)`` that were active in the last projection."""
        return self._cuts[self._ages == 0]

    def project(self, target: Array, atol: float) -> Array:
        """Return the projection of ``target``, which may violate a cut by ``atol``."""
        point = self._solve_dual(target)
        for _ in range(_CUT_ROUND_COUNT):
            x = self.factor @ point
            cuts = self.find_cuts(x)
            violated = cuts[cuts @ x < -atol]
            if not len(violated):
                break
            self._add_cuts(violated)
            point = self._solve_dual(target)
            if self._ages[-len(violated) :].all():  # the violations are rounding errors
                break
        return point

    def _add_cuts(self, cuts: Array) -> None:
        """Add ``cuts``, and drop those that have long been inactive."""
        used, kept = cuts.any(axis=0), self._ages < _MAX_AGE
        normals, previous = cuts[:, used] @ self.factor[used], self._normals[kept]
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        cross, gram = normals @ previous.T, self._gram[np.ix_(kept, kept)]
        self._gram = np.block([[gram, cross.T], [cross, normals @ normals.T]])
        self._cuts = np.vstack([self._cuts[kept], cuts])
        self._normals = np.vstack([previous, normals])
        self._multipliers = np.append(self._multipliers[kept], np.zeros(len(cuts)))
        self._ages = np.append(self._ages[kept], np.ones(len(cuts)))

    def _solve_dual(self, target: Array) -> Array:
        """Project ``target`` onto the present cuts, starting from the last active set."""
        if not len(self._cuts):
            return target
        from shapeform.solvers.qp._nnls_kernel import run_nnls

        atol = _SCORE_RTOL * np.linalg.norm(target)
        run_nnls(self._gram, -self._normals @ target, self._multipliers, atol)
        self._ages = np.where(self._multipliers > 0, 0, self._ages + 1)
        return np.asarray(target + self._multipliers @ self._normals)
