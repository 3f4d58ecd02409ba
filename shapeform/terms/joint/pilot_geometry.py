"""Estimate from the response where the basis of a smooth ``joint`` needs curvature.

A linear fit gives the trend, and a quadratic fit the apex and the principal axes of curvature. One
soft minimum of planes is fitted by nonlinear least squares, starting from one plane. Each iteration
splits the plane with the most concave residual, then updates all planes and their temperature by
the Levenberg-Marquardt method. It stops when the penalized leave-one-out error no longer decreases.
The procedure is deterministic.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.terms.axes import Box
from shapeform.terms.joint.basis import add_intercept, compute_soft_minimum

_MAX_PLANES, _MAX_PARAMETERS = 10, 60
_ROWS_PER_PARAMETER = 5
_MAX_SEARCH_ROWS = 25_000  # to select the plane count; all rows then refit the planes
_PARAMETER_PENALTY = 1.5  # empirical cost of the search, in units of the noise variance
_MAX_STALLED_SPLITS = 2  # consecutive splits without a lower cost
_MAX_ITER, _MAX_FINAL_ITER = 25, 6
_CONVERGENCE_RTOL = 0.3  # stop when a step gains less, relative to the noise variance
_SLOPE_PRIOR_STD = 1.0  # of the planes' slopes around their mean, in standardized units
_INITIAL_TEMPERATURE, _TEMP_BOUNDS = 0.3, (2e-3, 10.0)  # in response std
_INITIAL_DAMPING, _DAMPING_FACTOR = 1e-2, 5.0
_MIN_SPLIT = 0.05
_VARIANCE_FLOOR = 1e-8  # relative to the response variance
_RANK_RTOL = 1e-10  # a smaller relative eigenvalue indicates collinear columns


@dataclass(frozen=True)
class _Sample:
    """``z`` ``(1 + covariate_count, row_count)`` is ones and standardized covariates; ``weights``
    have mean one.
    """

    z: Array
    response: Array
    weights: Array

    def __len__(self) -> int:
        return len(self.weights)

    def subsample(self) -> "_Sample":
        step = 1 + (len(self) - 1) // _MAX_SEARCH_ROWS
        weights = self.weights[::step]
        return _Sample(self.z[:, ::step].copy(), self.response[::step], weights / weights.mean())

    def regress(self, columns: Array) -> Array:
        """Return the weighted least squares coefficients of ``columns`` ``(column_count,
        row_count)``.
        """
        weighted = columns * self.weights
        return np.linalg.lstsq(weighted @ columns.T, weighted @ self.response, _RANK_RTOL)[0]

    def residualize(self, columns: Array) -> Array:
        return self.response - self.regress(columns) @ columns

    def score_loo(self, residual: Array, columns: Array) -> float:
        """Return the leave-one-out error as a deviance, plus a penalty for the search.

        Unlike a parameter count, it detects a plane that fits only a few extreme rows.
        """
        weighted = columns * self.weights
        inverse = np.linalg.pinv(weighted @ columns.T, _RANK_RTOL, hermitian=True)
        leverage = np.einsum("pn,pn->n", inverse @ columns, weighted)
        loo_residual = residual / np.maximum(1 - leverage, _VARIANCE_FLOOR)
        error = self.weights @ loo_residual**2 / len(self)
        return len(self) * np.log(error + _VARIANCE_FLOOR) + _PARAMETER_PENALTY * len(columns)


@dataclass(frozen=True)
class PilotGeometry:
    """Pilot estimates, on covariates standardized by ``means`` and ``stds``.

    ``trend`` holds the linear fit's slopes. The quadratic fit decreases from its ``apex`` along the
    unit vectors ``axes``, by ``curvatures`` at distance one. The soft minimum of ``planes``
    (intercepts first) is proportional to the detrended fit; there are none if a quadratic fits as
    well. They are in units of ``temperature``, a fraction of the detrended response's standard
    deviation.
    """

    means: tuple[float, ...]
    stds: tuple[float, ...]
    trend: tuple[float, ...]
    axes: tuple[tuple[float, ...], ...]
    curvatures: tuple[float, ...]
    apex: tuple[float, ...]
    planes: tuple[tuple[float, ...], ...]
    temperature: float

    @classmethod
    def from_response(cls, x: Array, response: Array, weights: Array) -> "PilotGeometry":
        """Fit ``response`` ``(row_count,)`` on ``x`` ``(row_count, covariate_count)`` under
        ``weights``.
        """
        box = make_standardizing_box(x)
        data = _Sample(add_intercept(box.scale(x)), response, weights / weights.mean())
        trend = data.regress(data.z)[1:]
        planes, temperature = _fit_planes(data)
        axes, decay, apex = _fit_quadratic(data)
        return cls(
            means=tuple(box.start),
            stds=tuple(box.width),
            trend=tuple(trend),
            axes=tuple(map(tuple, axes)),
            curvatures=tuple(decay),
            apex=tuple(apex),
            planes=tuple(map(tuple, planes)),
            temperature=temperature,
        )

    @property
    def plane_prior_std(self) -> float:
        """The prior standard deviation of a plane's parameter in the pilot fit, in temperatures."""
        return _SLOPE_PRIOR_STD / self.temperature

    @property
    def box(self) -> Box:
        return Box(np.array(self.means), np.array(self.stds))


def make_standardizing_box(x: Array) -> Box:
    """Return the box that standardizes the columns of ``x``."""
    return Box(x.mean(axis=0), x.std(axis=0))


class _Fit:
    """``temperature * soft_minimum(planes @ z / temperature)`` evaluated on ``data``."""

    def __init__(self, data: _Sample, planes: Array, temperature: float) -> None:
        self.data, self.planes, self.temperature = data, planes, temperature
        self.affine_values = planes / temperature @ data.z
        self.minimum, self.plane_weights = compute_soft_minimum(self.affine_values)
        self.residual = data.response - temperature * self.minimum
        self.rss = float(data.weights @ self.residual**2)

    @cached_property
    def cost(self) -> float:
        return self.data.score_loo(self.residual, self.compute_jacobian())

    def compute_jacobian(self) -> Array:
        """Return ``(parameter_count, row_count)``, for the planes and then the log temperature."""
        by_planes = (self.plane_weights[:, None] * self.data.z).reshape(-1, len(self.data))
        by_softness = self.minimum - np.einsum("kn,kn->n", self.plane_weights, self.affine_values)
        return np.vstack([by_planes, self.temperature * by_softness])

    def apply_step(self, step: Array) -> "_Fit":
        temperature = np.clip(self.temperature * np.exp(np.clip(step[-1], -1, 1)), *_TEMP_BOUNDS)
        return _Fit(self.data, self.planes + step[:-1].reshape(self.planes.shape), temperature)


def _fit_quadratic(data: _Sample) -> tuple[Array, Array, Array]:
    """Return a quadratic fit's axes (as rows), curvatures, and apex clipped to the data range."""
    first, second = np.triu_indices(len(data.z))
    upper = np.zeros((len(data.z),) * 2)
    upper[first, second] = data.regress(data.z[first] * data.z[second])
    curvatures, vectors = np.linalg.eigh((upper + upper.T)[1:, 1:])
    decay, scores = np.maximum(-curvatures / 2, 0), vectors.T @ data.z[1:]
    slopes = upper[0, 1:] @ vectors
    peaks = np.divide(slopes, 2 * decay, out=np.zeros(len(decay)), where=decay > 0)
    return vectors.T, decay, vectors @ np.clip(peaks, scores.min(axis=1), scores.max(axis=1))


def _fit_planes(data: _Sample) -> tuple[Array, float]:
    no_planes = np.zeros((0, len(data.z))), _INITIAL_TEMPERATURE
    residual = data.residualize(data.z)
    std = np.sqrt(data.weights @ residual**2 / len(data))
    if std**2 <= _VARIANCE_FLOOR * np.var(data.response):
        return no_planes
    data = _Sample(data.z, residual / std, data.weights)
    sample, width = data.subsample(), len(data.z)
    parameters = min(_MAX_PARAMETERS, len(sample) // _ROWS_PER_PARAMETER)
    best = fit = _Fit(sample, np.zeros((1, width)), _INITIAL_TEMPERATURE)
    for count in range(2, min(_MAX_PLANES, parameters // width) + 1):
        fit = _run_levenberg_marquardt(_split_plane(fit), _MAX_ITER)
        best = min(best, fit, key=lambda candidate: candidate.cost)
        if count - len(best.planes) >= _MAX_STALLED_SPLITS:
            break
    if len(best.planes) == 1 or best.cost > _score_quadratic(sample):
        return no_planes
    if len(sample) < len(data):
        best = _run_levenberg_marquardt(_Fit(data, best.planes, best.temperature), _MAX_FINAL_ITER)
    return (best.planes - best.planes.mean(axis=0)) / best.temperature, float(best.temperature)


def _score_quadratic(data: _Sample) -> float:
    """Return the lower cost of an additive and a full quadratic."""
    first, second = np.triu_indices(len(data.z))
    products = data.z[first] * data.z[second]
    additive = products[(first == 0) | (first == second)]
    return min(data.score_loo(data.residualize(z), z) for z in (additive, products))


def _split_plane(fit: _Fit) -> _Fit:
    """Replace by two planes the one at which a hinge would reduce the RSS most."""
    data, options = fit.data, []
    for index, plane_weights in enumerate(fit.plane_weights):
        weights = plane_weights * data.weights
        center = data.z[1:] @ weights / weights.sum()
        u = data.z[1:] - center[:, None]
        residual = fit.residual - weights @ fit.residual / weights.sum()
        direction = np.linalg.eigh(u * (weights * residual) @ u.T)[1][:, 0]
        hinge = -np.abs(direction @ u)
        hinge -= weights @ hinge / weights.sum()
        moment = weights @ (hinge * residual)
        size = max(moment / max(weights @ hinge**2, TINY), _MIN_SPLIT)
        options.append((moment * size, index, size * np.append(-direction @ center, direction)))
    _, index, offset = max(options, key=lambda option: option[0])
    plane = fit.planes[index].copy()
    plane[0] += fit.temperature * np.log(2)  # two equal planes have a lower soft minimum than one
    planes = np.vstack([np.delete(fit.planes, index, axis=0), plane + offset, plane - offset])
    return _Fit(data, planes, fit.temperature)


def _run_levenberg_marquardt(fit: _Fit, max_iter: int) -> _Fit:
    """Minimize the RSS plus a ridge penalty that limits the slopes of planes with few rows."""
    (count, width), data = fit.planes.shape, fit.data
    noise = fit.rss / len(data) + _VARIANCE_FLOOR
    penalty = np.zeros((fit.planes.size + 1,) * 2)
    penalty[:-1, :-1] = np.kron(np.eye(count) - 1 / count, np.diag(np.arange(width) > 0))
    penalty *= noise / _SLOPE_PRIOR_STD**2
    identity = np.eye(len(penalty))

    def compute_loss(f: _Fit) -> float:
        return f.rss + float(f.planes.ravel() @ penalty[:-1, :-1] @ f.planes.ravel())

    damping = _INITIAL_DAMPING * len(data) / count
    sqrt_weights, hessian = np.sqrt(data.weights), None
    for _ in range(max_iter):
        if hessian is None:
            jacobian = fit.compute_jacobian()
            jacobian *= sqrt_weights
            rhs = jacobian @ (sqrt_weights * fit.residual) - penalty[:, :-1] @ fit.planes.ravel()
            hessian = jacobian @ jacobian.T + penalty
        trial = fit.apply_step(np.linalg.solve(hessian + damping * identity, rhs))
        gain = compute_loss(fit) - compute_loss(trial)
        if gain > 0:
            fit, hessian, damping = trial, None, max(damping / _DAMPING_FACTOR, _VARIANCE_FLOOR)
        else:
            damping *= _DAMPING_FACTOR**2
        if abs(gain) < _CONVERGENCE_RTOL * (fit.rss / len(data) + _VARIANCE_FLOOR):
            break
    return fit
