"""Transform a model with AR(1) noise into least squares on independent rows (Prais and Winsten, 1954).

Two rows of a series that are ``lag`` steps apart have Pearson residuals with the correlation
``phi = rho ** lag``. Subtracting ``phi`` times the previous row leaves independent innovations.
Each row is then rescaled so that a constant stays constant, which preserves the intercept and any
effects that are constant within a series. Under unit weights and ``phi = 0.5``, the values 1, 3, 2
become 1, 5, 1, with the weights 1, 1/3, 1/3.

Under a link the working response and weights of IRLS are transformed. The fixed point solves the
generalized estimating equations of Liang and Zeger (1986). Counts with an autoregressive rate also
have independent sampling noise (Zeger, 1988), which is the nugget.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from shapeform.arrays import Array
from shapeform.data.sample import Sample
from shapeform.losses import Loss

# Unequal weights can cancel a row's constant. Changing its filter by this much keeps it finite.
_MIN_CONSTANT = 1e-7
# The filter of a nugget is truncated at this coefficient, or at 64 rows.
_FILTER_ATOL, _MAX_DOUBLINGS = 1e-3, 6


@dataclass(frozen=True)
class Autocorrelation:
    """Noise with the correlation ``rho`` at one step, apart from an independent fraction ``nugget``.

    The unit triangular ``filter`` ``(row_count, row_count)`` maps noise of unit variance to
    independent innovations with the ``variances`` ``(row_count,)``.
    """

    rho: float
    nugget: float
    filter: sparse.csr_array
    variances: Array

    @classmethod
    def from_sample(
        cls, sample: Sample, rho: float, phi: Array, nugget: float
    ) -> "Autocorrelation":
        """Factor the correlations ``phi`` ``(pair_count,)`` of the pairs in ``sample.time_index``."""
        assert sample.time_index
        pairs, shape = (sample.time_index.rows, sample.time_index.previous), (len(sample),) * 2
        matrix = sparse.eye_array(len(sample), format="csr") - sparse.csr_array((phi, pairs), shape)
        variances = np.ones(len(sample))
        variances[pairs[0]] = np.maximum(1 - phi**2 * (1 - 2 * nugget), _MIN_CONSTANT)
        if nugget:  # the differences are a moving average: the innovations algorithm factors it
            for row, previous, covariance in zip(*pairs, nugget * phi):
                variances[row] -= covariance**2 / variances[previous]
            power = sparse.csr_array((nugget * phi / variances[pairs[1]], pairs), shape)
            for _ in range(_MAX_DOUBLINGS):  # the Neumann series of its inverse
                if power.max() < _FILTER_ATOL:
                    break
                matrix, power = matrix + power @ matrix, power @ power
        return cls(rho, nugget, matrix, variances)


@dataclass(frozen=True)
class Whitening:
    """``matrix`` ``(row_count, row_count)`` whitens a column under ``correlation``.

    ``response`` is the whitened working response, and ``curvature`` multiplies the row weights.
    ``working_weights`` are those of the rows before whitening.
    """

    correlation: Autocorrelation
    matrix: sparse.csr_array
    response: Array
    curvature: Array
    working_weights: Array

    @classmethod
    def from_sample(
        cls, sample: Sample, loss: Loss, eta: Array, correlation: Autocorrelation
    ) -> "Whitening":
        """Linearize ``loss`` at ``eta`` ``(row_count,)``, which excludes the offset."""
        information = loss.compute_information(sample.response, eta + sample.inputs.offset)
        working = loss.build_working_values(eta, sample.weights, *information)
        scale = np.sqrt(working.weights)
        exact = correlation.filter @ scale / scale
        constants = np.where(np.abs(exact) < _MIN_CONSTANT, _MIN_CONSTANT, exact)
        matrix = correlation.filter.copy()
        rows = np.repeat(np.arange(len(scale)), np.diff(matrix.indptr))
        matrix.data[matrix.indices == rows] += constants - exact
        matrix.data *= scale[matrix.indices] / (constants * scale)[rows]
        curvature = working.curvature * constants**2 / correlation.variances
        return cls(correlation, matrix, matrix @ working.response, curvature, working.weights)

    @cached_property
    def factorization(self) -> SuperLU:
        """The LU factors of ``matrix``, which is a permuted band matrix."""
        return splu(sparse.csc_array(self.matrix))

    def __getstate__(self) -> dict[str, object]:
        """Omit ``factorization``, which cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "factorization"}
