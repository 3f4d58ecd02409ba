"""The data of one plane search, residualized and scaled for the compiled kernels."""

from dataclasses import replace

import numpy as np

from shapeform.arrays import Array
from shapeform.linalg.residualizer import Residualizer
from shapeform.terms.maxmin.planes import Planes

_CONSTANT_RTOL = 1e-12  # relative to max |response|; a smaller scale is rounding error


class SearchData:
    """The fit of planes on ``design`` ``(rows, 1 + d)`` (ones, then whitened covariates) to
    ``response``, jointly with the columns ``nuisance``.

    Observations of zero weight are excluded. Slopes under the mask ``monotone`` are nonnegative.
    The search uses a response of unit scale, residualized on the unconstrained linear part and
    ``nuisance``; ``standardize_planes`` and ``unstandardize_planes`` convert to and from it.
    """

    def __init__(
        self, design: Array, response: Array, weights: Array, nuisance: Array, monotone: Array
    ) -> None:
        self.design = design
        self.response = response
        self.weights = weights
        self.nuisance_columns = nuisance
        self.train_indices = train = np.flatnonzero(weights)
        fractions = weights[train] / weights.sum()
        self.monotone_mask = _find_binding(design[train], nuisance[train], fractions, monotone)
        self.unconstrained_indices = unconstrained = np.flatnonzero(~self.monotone_mask)
        self.unpenalized = np.hstack([design[:, unconstrained], nuisance])
        self.residualizer = residualizer = Residualizer(self.unpenalized[train], fractions, True)
        sqrt_weights = residualizer.sqrt_weights * np.sqrt(len(train))
        residual = residualizer.residualize(
            sqrt_weights * (response[train] - response[train].mean())
        )
        self.scale = float(np.sqrt(np.mean(residual**2)))
        self.is_constant = self.scale <= _CONSTANT_RTOL * np.abs(response).max()
        self.scale = 1.0 if self.is_constant else self.scale
        self.x = np.ascontiguousarray(design[train].T * sqrt_weights)
        self.y = residual / self.scale
        is_nuisance = residualizer.kept >= len(unconstrained)
        self.nuisance_basis = np.ascontiguousarray(residualizer.basis.T[is_nuisance])
        self.stacked = np.ascontiguousarray(np.vstack([self.x, self.nuisance_basis, self.y]).T)

    def __len__(self) -> int:
        return len(self.y)

    def draw_subsample(self, row_count: int, rng: np.random.Generator) -> "SearchData":
        """Return the data of a random subsample of ``row_count`` observations."""
        indices = np.sort(rng.choice(self.train_indices, row_count, replace=False))
        design, nuisance = self.design[indices], self.nuisance_columns[indices]
        return SearchData(
            design, self.response[indices], self.weights[indices], nuisance, self.monotone_mask
        )

    def unstandardize_planes(self, planes: Planes) -> Planes:
        """Return ``planes`` in the units of the response, with their linear part."""
        planes = replace(planes, coefficients=planes.coefficients * self.scale)
        linear = np.zeros(len(self.x))
        linear[self.unconstrained_indices] = self._fit_unpenalized(planes)[
            : len(self.unconstrained_indices)
        ]
        return replace(planes, coefficients=planes.coefficients + linear)

    def standardize_planes(self, planes: Planes) -> Planes:
        """Return ``planes`` on the scale of the residualized response."""
        design, sqrt_weights = self.design[self.train_indices], self.x[0]
        residual = self.y * self.scale - sqrt_weights * planes.evaluate(design)
        linear = np.zeros(len(self.x))
        linear[self.unconstrained_indices] = np.linalg.lstsq(
            self.x[self.unconstrained_indices].T, residual
        )[0]
        return replace(planes, coefficients=(planes.coefficients + linear) / self.scale)

    def predict(self, planes: Planes) -> tuple[Array, Array]:
        """Return the values ``(rows,)`` of unstandardized ``planes``, and those of the
        other terms.
        """
        return planes.evaluate(self.design), self.unpenalized @ self._fit_unpenalized(planes)

    def compute_loss(self, planes: Planes) -> float:
        """Return the RSS of unstandardized ``planes``, on the standardized scale."""
        residual = self.response - np.add(*self.predict(planes))
        return float(np.sum((self.x[0] * residual[self.train_indices] / self.scale) ** 2))

    def _fit_unpenalized(self, planes: Planes) -> Array:
        return self.residualizer.compute_coefficients(
            self.response[self.train_indices] - planes.evaluate(self.design[self.train_indices])
        )


def _find_binding(design: Array, nuisance: Array, fractions: Array, monotone: Array) -> Array:
    """Return the mask ``monotone`` without the columns that the other terms span and can cancel."""
    if not monotone.any():
        return monotone
    columns = np.hstack([design[:, ~monotone], nuisance, design[:, monotone]])
    kept = np.isin(np.arange(columns.shape[1]), Residualizer(columns, fractions, True).kept)
    binding = monotone.copy()
    binding[monotone] = kept[-monotone.sum() :]
    return binding
