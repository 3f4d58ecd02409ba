"""The saved form of the unconstrained model's coefficients and covariance."""

import base64
from typing import Annotated, Any

import numpy as np
from pydantic import Field, model_validator

from shapeform.arrays import Array
from shapeform.design.model_matrix import ModelMatrix, TermBasis
from shapeform.inference.covariance.absorbed_effects import MAX_STORED_MEANS, AbsorbedEffectVariance
from shapeform.inference.covariance.coefficients import CoefficientCovariance
from shapeform.inference.covariance.complete_case_intercept import CompleteCaseIntercept
from shapeform.inference.covariance.direction_violation import DirectionViolation
from shapeform.inference.covariance.satterthwaite import VarianceComponent
from shapeform.inference.covariance.thresholds import ThresholdCovariance
from shapeform.terms.saved import AnyBasis, Attribute, Floats, Real, Saved


class SavedTriangle(Saved):
    """A matrix: each row up to its last nonzero entry, as little-endian doubles in base 64."""

    width: int
    lengths: list[int]
    values: str

    @model_validator(mode="before")
    @classmethod
    def _pack_matrix(cls, matrix: Any) -> Any:
        if not isinstance(matrix, np.ndarray):
            return matrix
        is_stored = np.logical_or.accumulate(matrix[:, ::-1] != 0, axis=1)[:, ::-1]
        values = base64.b64encode(matrix[is_stored].astype("<f8").tobytes()).decode()
        return {
            "width": matrix.shape[1],
            "lengths": is_stored.sum(axis=1).tolist(),
            "values": values,
        }

    def restore(self) -> Array:
        is_stored = np.arange(self.width) < np.array(self.lengths)[:, None]
        matrix = np.zeros(is_stored.shape)
        matrix[is_stored] = np.frombuffer(base64.b64decode(self.values), "<f8")
        return matrix


class SavedTermBasis(Saved, runtime_type=TermBasis):
    term: Annotated[int, Attribute("term_index")]
    level: int
    basis: AnyBasis


class SavedModelMatrix(Saved, runtime_type=ModelMatrix):
    intercept: bool
    linear: Annotated[int, Attribute("linear_count")]
    nodes: Annotated[list[SavedTermBasis], Attribute("bases")]
    pinned: Annotated[list[int], Attribute("fixed_at_zero")]


class SavedAbsorbedEffectVariance(Saved, runtime_type=AbsorbedEffectVariance):
    sizes: list[int]
    means: SavedTriangle
    heights: Annotated[Floats, Attribute("fit_effects")]
    variances: Floats
    overall: Annotated[Real, Attribute("shared_variance")]
    cov_factors: list[Floats] = Field(default_factory=list)


class SavedVarianceComponent(Saved, runtime_type=VarianceComponent):
    spread: Annotated[SavedTriangle, Attribute("cov_factor")]
    df: float


class SavedCompleteCaseIntercept(Saved, runtime_type=CompleteCaseIntercept):
    means: Floats
    height: Real
    error: Real


class SavedDirectionViolation(Saved, runtime_type=DirectionViolation):
    term_index: int
    index: int
    level: int
    grid: Floats
    shifts: Floats


class SavedThresholdCovariance(Saved, runtime_type=ThresholdCovariance):
    thresholds: Floats
    gaps: Floats
    shares: Floats
    contrasts: SavedTriangle
    estimates: Floats
    cov_factor: SavedTriangle


class SavedCoefficientCovariance(Saved):
    features: Annotated[SavedModelMatrix, Attribute("basis")]
    coefficients: Floats
    spread: Annotated[SavedTriangle, Attribute("cov_factor")]
    means: Floats
    null: Floats
    collinear: int
    df: int
    use_t: bool
    absorbed: bool
    adds_gap: bool
    levels: SavedAbsorbedEffectVariance | None
    between: list[SavedVarianceComponent] = Field(default_factory=list)
    random_levels: SavedAbsorbedEffectVariance | None = None
    complete: SavedCompleteCaseIntercept | None = None
    bias_weight: float = Field(default=1.0, ge=0, le=1)
    monotone_weight: float = Field(default=0.0, ge=0, le=1)
    violations: list[SavedDirectionViolation] = Field(default_factory=list)
    is_centered: bool = False
    thresholds: SavedThresholdCovariance | None = None

    @classmethod
    def derive_fields(cls, covariance: CoefficientCovariance) -> dict[str, Any]:
        """Omit the variances of effects in ``covariance`` that are too large for a file."""
        variances = {"levels": covariance.levels, "random_levels": covariance.random_levels}
        omitted = {
            key: None for key, v in variances.items() if v and v.means.size > MAX_STORED_MEANS
        }
        return {"adds_gap": covariance.bias_weight > 0, **omitted}

    def restore(self) -> CoefficientCovariance:
        attributes = self.restore_attributes("adds_gap", "bias_weight")
        return CoefficientCovariance(bias_weight=self.bias_weight * self.adds_gap, **attributes)
