"""The contents of a saved model."""

from dataclasses import dataclass

from shapeform.arrays import Array
from shapeform.data.design import Design
from shapeform.design.predictor import Predictor
from shapeform.diagnostics.constraint_cost import ConstraintCost
from shapeform.diagnostics.extrapolation import TrainingSupport
from shapeform.diagnostics.functional_anova import ComponentMoments
from shapeform.inference.breakpoint_intervals import LineErrors
from shapeform.inference.covariance.coefficients import CoefficientCovariance
from shapeform.inference.fit_metadata import FitMetadata
from shapeform.inference.fit_statistics import FitStatistics
from shapeform.inference.hypotheses.instruments import Diagnostics
from shapeform.inference.hypotheses.score_tests import TestResult
from shapeform.inference.prediction_intervals import ConformalCalibration
from shapeform.solvers.kkt import Certificate


@dataclass(frozen=True)
class Snapshot:
    """A fit without its training rows. Dictionaries are keyed by term index.

    A string instead of a test or of ``conformal`` is the reason that it is unavailable.
    """

    design: Design
    predictor: Predictor
    certificate: Certificate
    metadata: FitMetadata
    statistics: FitStatistics
    smearing: float
    overall_test: TestResult
    zero_tests: dict[int, TestResult | str]
    curvature_tests: dict[int, TestResult | str]
    shape_tests: dict[int, TestResult | str]
    edf: Array
    covariance: CoefficientCovariance
    conformal: ConformalCalibration | str
    support: TrainingSupport
    random_means: Array
    constraint_costs: tuple[ConstraintCost, ...]
    component_sizes: dict[int, tuple[ComponentMoments, ...]]
    line_errors: dict[int, tuple[LineErrors, ...]]
    near_duplicates: dict[int, tuple[tuple[int, ...], ...]]
    importances: dict[str, float] | None = None
    instruments: Diagnostics | None = None
    alpha_std_err: float | None = None
    has_two_way_clusters: bool = False
