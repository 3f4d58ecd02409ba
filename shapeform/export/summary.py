"""The saved forms of what a summary shows."""

from itertools import combinations
from typing import Annotated, Any, Literal

from pydantic import Field

from shapeform.diagnostics.constraint_cost import ConstraintCost
from shapeform.export.design import SavedLevel
from shapeform.inference.fit_metadata import FitMetadata
from shapeform.inference.fit_statistics import FitStatistics
from shapeform.inference.hypotheses.score_tests import TestResult
from shapeform.inference.serial_noise import SerialNoise
from shapeform.losses import parse_loss
from shapeform.selection.variation_bound import Path
from shapeform.solvers.kkt import Certificate
from shapeform.terms.saved import Attribute, Floats, Real, Saved
from shapeform.validation.collinearity import Collinearity

# Each status that a file can hold, and the choices that it takes as given.
_GIVEN_BY_STATUS = {
    Certificate(0.0, 0, given).status: given
    for count in range(5)
    for given in combinations(("planes", "breakpoints", "turn", "common terms"), count)
}


class SavedCertificate(Saved):
    violation: Real
    lattice_size: int
    status: str

    def restore(self) -> Certificate:
        return Certificate(self.violation, self.lattice_size, _GIVEN_BY_STATUS[self.status])


class SavedStatistics(Saved, runtime_type=FitStatistics):
    rsquared: Real
    rsquared_adj: Real
    rsquared_within: Real
    pearson_dispersion: Real | None = None
    df_model: Real
    df_resid: Real
    scale: Real
    llf: Real
    aic: Real
    bic: Real
    deviance: Real
    null_deviance: Real
    centered_tss: Real
    ess: Real


class SavedTest(Saved, runtime_type=TestResult):
    null: str
    name: str
    statistic: Real
    pvalue: Real
    covariate: str = ""


class SavedCost(Saved, runtime_type=ConstraintCost):
    binds: bool
    rise: Real


class SavedPath(Saved, runtime_type=Path):
    bounds: Floats
    losses: Floats
    shares: Floats


class SavedAliasedColumn(Saved):
    """A column that is not identified, and the position of its term (-1 for the intercept)."""

    term: int
    name: str

    def restore(self) -> tuple[int, str]:
        return self.term, self.name


class SavedCollinearity(Saved, runtime_type=Collinearity):
    lost: list[SavedAliasedColumn]
    groups: list[str]
    pinned: list[int]


class SavedSerialNoise(Saved, runtime_type=SerialNoise):
    column: str
    step: str
    correlation: Real
    nugget: Real


class SavedFitMetadata(Saved):
    loss: str
    nobs: int
    ssr: Real
    cov_type: str
    seed: int
    weighted: bool
    cluster: Annotated[str | None, Attribute("cluster_name")]
    clusters: Annotated[int, Attribute("cluster_count")]
    dropped: dict[str, int]
    collinearity: SavedCollinearity
    is_moderated: bool = False
    trial_source: Literal["", "one", "weights"] = ""
    ar1: SavedSerialNoise | None = None
    loss_state: dict[str, list[SavedLevel]] = Field(default_factory=dict)

    @classmethod
    def derive_fields(cls, metadata: FitMetadata) -> dict[str, Any]:
        return {"loss": str(metadata.loss), "loss_state": metadata.loss.get_state()}

    def restore_metadata(self, paths: dict[int, Path]) -> FitMetadata:
        loss = parse_loss(self.loss).with_state(self.loss_state)
        return FitMetadata(loss=loss, paths=paths, **self.restore_attributes("loss", "loss_state"))
