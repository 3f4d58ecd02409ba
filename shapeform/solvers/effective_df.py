"""Effective degrees of freedom: the trace of the hat matrix, with the active constraints fixed.

Without a penalty the trace is a count: five active knots under one active bound give four. A
variable whose penalty equals its column's squared norm gives one half. Large problems use
Hutchinson's stochastic trace estimator.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shapeform.arrays import Array, to_dense
from shapeform.solvers.master_problem import Iterate
from shapeform.solvers.qp.polish import factor_kkt_system
from shapeform.solvers.qp.quadratic_program import QuadraticProgram

_MAX_EXACT_SIZE = 1_500  # variables off their bounds, above which the trace is estimated
_N_PROBES = 200  # empirical: trades the estimator's variance against time
_ACTIVE_ATOL = 1e-9  # standardized slack of an active constraint


@dataclass(frozen=True)
class ActiveSet:
    """A solved ``qp`` with its ``ridge``, primal ``x``, ``duals`` and ``block_slices`` by name.

    ``auxiliary_rank`` is the rank of the unpenalized columns that were not projected out.
    """

    qp: QuadraticProgram
    ridge: Array
    x: Array
    duals: Array
    block_slices: dict[str, slice]
    auxiliary_rank: int

    @classmethod
    def from_iterate(cls, iterate: Iterate) -> "ActiveSet":
        problem, offsets = iterate.subproblem, iterate.subproblem.offsets.tolist()
        blocks = dict(zip(iterate.master.program.blocks, map(slice, offsets, offsets[1:])))
        rank = iterate.master.space.residualizer.dimension if len(iterate.x) > offsets[-1] else 0
        return cls(problem.qp, problem.ridge, iterate.x, iterate.duals, blocks, rank)

    def compute_edf(self) -> dict[str, float]:
        """Return the edf by block. Dimensions shared with unpenalized columns are excluded."""
        diagonal = self._hat_diagonal
        edfs = {name: float(diagonal[span].sum()) for name, span in self.block_slices.items()}
        total = max(0.0, diagonal.sum() - self.auxiliary_rank)
        total = total if self.ridge.any() else round(total)
        edf_sum = sum(edfs.values())
        return {name: total * edf / edf_sum if edf_sum > 0 else 0.0 for name, edf in edfs.items()}

    def compute_edf_reductions(self, name: str) -> Array:
        """Return the edf that constraints remove from each column of the unpenalized block ``name``."""
        span = self.block_slices[name]
        gram = to_dense(self.qp.gram[span, span])
        unconstrained = factor_kkt_system(gram, np.zeros((0, len(gram))))(gram).diagonal()
        return np.asarray(unconstrained - self._hat_diagonal[span])

    @cached_property
    def _hat_diagonal(self) -> Array:
        qp, diagonal = self.qp, np.zeros(len(self.x))
        free_mask = ~qp.nonnegative | (self.x > 0)
        count = int(free_mask.sum())
        if not count:
            return diagonal
        active = qp.limits - qp.matrix @ self.x < np.maximum(self.duals, _ACTIVE_ATOL)
        active |= qp.is_equality
        gram = qp.gram[free_mask][:, free_mask]
        solve = factor_kkt_system(gram, qp.matrix[active][:, free_mask])
        if count <= _MAX_EXACT_SIZE:
            probes = np.eye(count)
        else:
            probes = np.random.default_rng(0).choice([-1, 1], (count, _N_PROBES)) / _N_PROBES**0.5
        data_part = gram @ probes - self.ridge[free_mask, None] * probes
        solved = solve(np.vstack([data_part, np.zeros((active.sum(), probes.shape[1]))]))
        diagonal[free_mask] = np.sum(probes * solved[:count], axis=1)
        return diagonal
