"""Format 2 of a saved model. Its field names are the keys of the file, so they never change."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from shapeform.design.predictor import FittedTerm, Predictor
from shapeform.diagnostics.extrapolation import TrainingSupport
from shapeform.diagnostics.functional_anova import ComponentMoments
from shapeform.export.covariance import SavedCoefficientCovariance
from shapeform.export.design import SavedDesign
from shapeform.export.intervals import (
    SavedConformal,
    SavedMahalanobisEnvelope,
    SavedRegion,
    SavedSpan,
    restore_extent,
)
from shapeform.export.snapshot import Snapshot
from shapeform.export.summary import (
    SavedCertificate,
    SavedCost,
    SavedFitMetadata,
    SavedPath,
    SavedStatistics,
    SavedTest,
)
from shapeform.formula.conditions import get_constant_bounds
from shapeform.inference.breakpoint_intervals import LineErrors
from shapeform.inference.hypotheses.instruments import Diagnostics
from shapeform.terms import KINDS
from shapeform.terms.column import FittedColumn
from shapeform.terms.function import AnyFunction
from shapeform.terms.random import SavedRandomEffect
from shapeform.terms.saved import Attribute, Floats, Real, Saved, restore_value
from shapeform.validation.model_checks import adapt_design


class SavedComponentSize(Saved, runtime_type=ComponentMoments):
    covariates: Annotated[list[int], Attribute("axes")]
    mean: Real
    variance: Real


class SavedLineErrors(Saved, runtime_type=LineErrors):
    slope_errors: Floats
    breakpoint_errors: Floats
    lower: Floats
    upper: Floats
    critical: Annotated[Real, Attribute("critical_value")]


class SavedTerm(Saved):
    """A shaped term. ``functions``, ``constants`` and ``regions`` have an entry for each level."""

    position: int
    functions: list[AnyFunction]
    constants: Floats
    ranges: Floats
    regions: list[SavedRegion]
    span: SavedSpan | None
    path: SavedPath | None
    curvature: SavedTest | str
    shape_test: SavedTest | str
    zero_test: SavedTest | str = ""  # formats 1 and 2 have none
    sizes: list[SavedComponentSize] = Field(default_factory=list)  # format 1 has none
    lines: list[SavedLineErrors] = Field(default_factory=list)
    near_duplicates: list[list[int]] = Field(default_factory=list)

    @classmethod
    def from_snapshot(cls, model: Snapshot, index: int) -> Self:
        term, support = model.predictor.terms[index], model.support.term_supports[index]
        return cls.from_attributes(
            term,
            position=index,
            regions=support.regions,
            span=support,
            path=model.metadata.paths.get(index),
            curvature=model.curvature_tests[index],
            zero_test=model.zero_tests[index],
            shape_test=model.shape_tests[index],
            sizes=model.component_sizes[index],
            lines=model.line_errors[index],
            near_duplicates=list(map(list, model.near_duplicates[index])),
        )

    def restore_fitted_term(self) -> FittedTerm:
        if not len(self.functions) == len(self.constants) == len(self.regions):
            raise ValueError("a term needs one function, constant and region for each level")
        if any(not 0 <= j < self.ranges.shape[1] for group in self.near_duplicates for j in group):
            raise ValueError("near_duplicates names a missing covariate")
        functions = tuple(function.restore() for function in self.functions)
        return FittedTerm(functions, self.constants, self.ranges)


class SavedLinear(Saved):
    """The linear part of the predictor. ``low`` and ``high`` are its columns' training ranges."""

    intercept: Real
    coefficients: Floats
    effects: list[Floats]
    low: Floats
    high: Floats


class SavedInstruments(Saved, runtime_type=Diagnostics):
    strength: dict[str, Real]
    overidentification: SavedTest | str


class SavedModel(Saved):
    design: SavedDesign
    linear: SavedLinear
    terms: list[SavedTerm]
    certificate: SavedCertificate
    record: SavedFitMetadata
    statistics: SavedStatistics
    edf: Floats
    smearing: Real
    overall: Annotated[SavedTest, Attribute("overall_test")]
    companion: Annotated[SavedCoefficientCovariance, Attribute("covariance")]
    conformal: SavedConformal | str
    cloud: SavedMahalanobisEnvelope | None
    random: list[SavedRandomEffect] = Field(default_factory=list)
    costs: Annotated[list[SavedCost], Attribute("constraint_costs")] = Field(default_factory=list)
    random_means: list[Real] = Field(default_factory=list)
    instruments: SavedInstruments | None = None
    alpha_std_err: Real | None = None
    two_way: Annotated[bool, Attribute("has_two_way_clusters")] = False
    importances: dict[str, Real] | None = None

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """Check JSON data against the schema, with the forms that the table of kinds lists."""
        forms = [function.form for kind in KINDS.values() for function in kind.function_types]
        bases = [basis.form for kind in KINDS.values() for basis in kind.basis_types]
        return cls.model_validate(data, strict=True, context=[*forms, *bases, FittedColumn.form])

    @classmethod
    def from_snapshot(cls, model: Snapshot) -> Self:
        predictor, support = model.predictor, model.support
        return cls.from_attributes(
            model,
            linear=SavedLinear.from_attributes(predictor, low=support.low, high=support.high),
            terms=[SavedTerm.from_snapshot(model, index) for index in predictor.terms],
            record=SavedFitMetadata.from_attributes(model.metadata),
            cloud=support.envelope,
            random=predictor.random,
            random_means=model.random_means.tolist(),
        )

    def restore(self) -> Snapshot:
        linear, terms = self.linear, self.terms
        attributes = self.restore_attributes("linear", "terms", "record", "random_means")
        random, envelope = attributes.pop("random"), attributes.pop("cloud")
        shapes = {term.position: term.restore_fitted_term() for term in terms}
        bounds = get_constant_bounds(attributes["design"].graph.constraints)
        paths = {term.position: term.path.restore() for term in terms if term.path}
        extents = {t.position: restore_extent(shapes[t.position], t.regions, t.span) for t in terms}
        metadata = self.record.restore_metadata(paths)
        return Snapshot(
            design=adapt_design(attributes.pop("design"), metadata.loss),
            predictor=Predictor(
                linear.intercept, linear.coefficients, shapes, tuple(linear.effects), random, bounds
            ),
            metadata=metadata,
            zero_tests={term.position: restore_value(term.zero_test) for term in terms},
            curvature_tests={term.position: restore_value(term.curvature) for term in terms},
            shape_tests={term.position: restore_value(term.shape_test) for term in terms},
            support=TrainingSupport(linear.low, linear.high, extents, envelope),
            random_means=np.array(self.random_means),
            component_sizes={term.position: restore_value(term.sizes) for term in terms},
            line_errors={term.position: restore_value(term.lines) for term in terms},
            near_duplicates={t.position: tuple(map(tuple, t.near_duplicates)) for t in terms},
            **attributes,
        )
