"""A fixed assignment of observations to planes, under which ``maxmin`` is linear in the planes."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import Array, Matrix
from shapeform.terms.maxmin.planes import Planes
from shapeform.tolerances import DEPENDENCE_RTOL


@dataclass(frozen=True, eq=False)
class Assignment:
    """Each observation's entry (``active_entries``) and plane (``plane_index``), ``(rows,)``.

    ``constraint_signs`` ``(entries, training rows)`` is 1 where an entry is at most the assigned
    plane, -1 where it is at least that plane, and otherwise 0. ``preconditioner`` maps the variables
    to the planes relative to ``reference_plane``; ``null_basis`` spans their unidentified directions.
    """

    active_entries: Array
    plane_index: Array
    train_planes: Array  # ``plane_index`` of the training rows
    reference_plane: int
    constraint_signs: Array
    preconditioner: Matrix
    null_basis: Matrix

    @classmethod
    def from_planes(
        cls, planes: Planes, design: Array, train: Array, monotone_count: int
    ) -> "Assignment":
        """Assign the rows of ``design`` to ``planes``, and constrain those at indices ``train``."""
        active_entries, argmins = planes.assign_rows(design)
        plane_index = planes.plane_index[active_entries]
        assigned = plane_index[train]
        reference = int(np.bincount(assigned).argmax())
        same_group = planes.group[:, None] == planes.group[active_entries[train]]
        is_minimum = argmins[:, train][planes.group] == np.arange(len(planes.group))[:, None]
        signs = np.where(same_group, np.int8(-1), is_minimum)
        signs[planes.plane_index[:, None] == assigned] = 0
        # A steep plane on a narrow region is ill-conditioned, so each is whitened separately.
        transforms, null_bases = [], []
        for plane in np.delete(np.arange(len(planes.coefficients)), reference):
            rows = design[train[assigned == plane]]
            rows /= np.abs(rows).max(axis=1, keepdims=True)  # limits the influence of outliers
            values, vectors = np.linalg.eigh(rows.T @ rows)
            null = values <= DEPENDENCE_RTOL * values.max()
            transforms.append(vectors / np.sqrt(np.where(null, 1, values / len(train))))
            null_bases.append(vectors[:, null])
        transforms.append(np.eye(monotone_count))
        null_bases.append(np.zeros((monotone_count, 0)))
        preconditioner, null_basis = (
            sparse.csr_array(linalg.block_diag(np.zeros((0, 0)), *matrices))
            for matrices in (transforms, null_bases)
        )
        return cls(
            active_entries, plane_index, assigned, reference, signs, preconditioner, null_basis
        )
