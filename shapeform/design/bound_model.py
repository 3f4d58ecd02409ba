"""A formula bound to data: the unpenalized columns, and one block per term and level."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shapeform.arrays import Array
from shapeform.data.design import Design, Inputs
from shapeform.data.sample import Sample
from shapeform.design.bound_constraint import BoundConstraint, bind_constraints
from shapeform.design.first_stage import FirstStage
from shapeform.design.predictor import Predictor
from shapeform.design.random_effects import build_random_effects
from shapeform.design.term_layout import LayoutBuilder, TermLayout
from shapeform.design.whitening import Autocorrelation, Whitening
from shapeform.formula import ModelGraph, TermSpec
from shapeform.linalg.residualizer import Residualizer
from shapeform.losses import Loss, Squared
from shapeform.program.block import Block
from shapeform.program.linear_blocks import FixedEffects, LinearBlock, RandomEffects
from shapeform.program.program import EFFECTS, RANDOM, UNPENALIZED, Program
from shapeform.program.row_mapping import RepeatedRowsBlock, Rows, RowSubsetBlock
from shapeform.terms import resolve_term_form
from shapeform.terms.base import TermBlock
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.lattice.sizing import limit_quantile_knots
from shapeform.terms.smooth import SmoothBlock

SIGNED = "signed columns"

Bounds = Mapping[int, float | None]


@dataclass(frozen=True)
class Linearization:
    """The least squares model of a conditional or marginal likelihood.

    ``response`` excludes the offset, and ``curvature`` multiplies the row weights; both are
    ``(row_count,)``. ``dispersion`` is the noise variance that random effects are integrated under.
    """

    response: Array
    curvature: Array
    dispersion: float = 1.0

    def compute_information(self, eta: Array) -> tuple[Array, Array]:
        """Return the score and curvature at ``eta`` ``(row_count,)``, which excludes the offset."""
        return self.curvature * (self.response - eta), self.curvature


@dataclass(frozen=True, eq=False, repr=False)
class BoundModel:
    """A model specified up to its row mask and its bounds ``V``, which tuning varies.

    Blocks are built on the covariate patterns (groups of rows that agree in every predictor), and
    ``inputs`` and ``weights`` have one row per pattern. The ``unpenalized`` columns are the
    intercept, then those of the shaped terms, then the linear ones; ``names`` has the term index
    and name of each. Under a ``whitening`` the response, weights and columns are transformed from
    those of ``source``; the covariates in ``inputs`` are not.
    """

    design: Design
    sample: Sample
    loss: Loss
    bases: dict[int, BasisSpec]  # of the shaped terms, by term index
    constraints: Sequence[BoundConstraint]
    inputs: Inputs
    weights: Array
    row_weights: Array
    layouts: dict[str, TermLayout]
    unpenalized: Array
    names: list[tuple[int, str]]
    linear_slice: slice
    signs: Array
    sign_constrained: LinearBlock
    effects: FixedEffects | None
    random: RandomEffects | None
    first_stage: FirstStage | None
    noise_density: Array | None = None  # noise density at the quantile, if fixed
    linearization: Linearization | None = None
    is_linearized: bool = False  # whether programs minimize ``linearization`` in place of ``loss``
    whitening: Whitening | None = None
    source: "BoundModel | None" = None

    @property
    def unwhitened(self) -> "BoundModel":
        return self.source or self

    def whiten(self, values: Array) -> Array:
        """Apply any whitening to ``values`` ``(row_count, ...)``."""
        return self.whitening.matrix @ values if self.whitening else values

    def unwhiten(self, values: Array) -> Array:
        """Invert ``whiten`` on ``values`` ``(row_count, ...)``."""
        return self.whitening.factorization.solve(values) if self.whitening else values

    @property
    def graph(self) -> ModelGraph:
        return self.design.graph

    @cached_property
    def shaped(self) -> dict[int, TermSpec]:
        return {term_index: spec.term for term_index, spec in self.bases.items()}

    @property
    def V(self) -> dict[int, tuple[float, ...] | str | None]:
        return {term_index: term.V for term_index, term in self.shaped.items()}

    def build_program(self, bounds: Bounds, mask: Array | None = None) -> Program:
        """Return the program under ``bounds``, with zero weight outside the row ``mask``."""
        return self.assemble_program(self.build_blocks(bounds), mask)

    def assemble_program(self, blocks: Mapping[str, Block], mask: Array | None = None) -> Program:
        """Return the program of pattern-level ``blocks``, with zero weight outside ``mask``."""
        sample = self.sample
        if len(self.unpenalized) < len(sample):
            blocks = {
                name: RepeatedRowsBlock(block, sample.pattern_index)
                for name, block in blocks.items()
            }
        weights = self.row_weights if mask is None else self.row_weights * mask
        offset = sample.inputs.offset
        if self.is_linearized and (local := self.linearization):
            arguments = local.response, weights * local.curvature, np.zeros(len(sample))
            return Program(Squared(), *arguments, blocks, self.graph.intercept)
        return Program(self.loss, sample.response, weights, offset, blocks, self.graph.intercept)

    def build_blocks(self, bounds: Bounds) -> dict[str, Block]:
        """Return every pattern-level block by name, under ``bounds`` by term index."""
        blocks: dict[str, Block] = {}
        for name, layout in self.layouts.items():
            bound = bounds.get(layout.term_index)
            block = layout.block.with_bound(bound) if bound else layout.block
            rows = layout.support
            blocks[name] = (
                block if rows is None else RowSubsetBlock(block, rows, len(self.unpenalized))
            )
        if self.signs.any():
            blocks[SIGNED] = self.sign_constrained
        blocks[UNPENALIZED] = LinearBlock(self.unpenalized)
        if self.effects:
            blocks[EFFECTS] = self.effects
        if self.random:
            blocks[RANDOM] = self.random
        return blocks

    def get_layouts(self, index: int) -> dict[str, TermLayout]:
        """Return the layouts of the term at ``index`` by block name, in level order."""
        return {name: layout for name, layout in self.layouts.items() if layout.term_index == index}

    def scatter_to_patterns(self, name: str, values: Rows) -> Rows:
        """Expand ``values`` from the rows of the block ``name`` to all patterns, with zero fill."""
        return self.layouts[name].scatter(values, len(self.weights))

    def with_bases(self, bases: Mapping[int, BasisSpec]) -> "BoundModel":
        """Return the model on other ``bases``, rebuilt only if they differ."""
        return self if bases == self.bases else self.rebuild_blocks(bases)

    def rebuild_blocks(self, bases: Mapping[int, BasisSpec]) -> "BoundModel":
        """Return the model on ``bases``, with no penalties and under the same whitening."""
        source = self.unwhitened
        model = build_bound_model(self.design, source.sample, source.loss, bases)
        return model.with_whitening(self.whitening) if self.whitening else model

    def with_loss(self, loss: Loss) -> "BoundModel":
        """Return the model with another ``loss``."""
        return replace(self, loss=loss)

    def with_least_squares(self, linearization: Linearization | None) -> "BoundModel":
        """Return the model whose programs minimize ``linearization``."""
        return replace(self, linearization=linearization, is_linearized=True)

    def build_whitening(self, eta: Array, correlation: Autocorrelation) -> Whitening:
        """Return the whitening at the unwhitened ``eta`` ``(row_count,)``, without the offset."""
        return Whitening.from_sample(self.unwhitened.sample, self.unwhitened.loss, eta, correlation)

    def with_whitening(self, whitening: Whitening) -> "BoundModel":
        """Return the least squares model under ``whitening``, which replaces any previous one."""
        source, layouts = self.unwhitened, {}
        for name, layout in self.layouts.items():
            raw = source.layouts[name].block
            assert isinstance(layout.block, SmoothBlock) and isinstance(raw, SmoothBlock)
            columns = source.scatter_to_patterns(name, raw.basis_matrix).explicit_matrix
            block = layout.block.with_basis_matrix(whitening.matrix @ columns)
            layouts[name] = replace(layout, block=block, projected=True)
        inputs = replace(source.inputs, offset=np.zeros(len(whitening.response)))
        weights = source.sample.weights * whitening.curvature
        signed, random = source.sign_constrained, self.random
        if random and random.values is not None:  # a series lies within one level
            random = replace(random, values=whitening.matrix @ self.unwhiten(random.values))
        return replace(
            self,
            sample=replace(
                source.sample, inputs=inputs, response=whitening.response, weights=weights
            ),
            loss=Squared(),
            inputs=inputs,
            weights=source.weights * whitening.curvature,
            row_weights=source.row_weights * whitening.curvature,
            layouts=layouts,
            unpenalized=whitening.matrix @ source.unpenalized,
            sign_constrained=replace(signed, matrix=whitening.matrix @ signed.matrix),
            random=random,
            whitening=whitening,
            source=source,
        )

    def with_response(self, response: Array) -> "BoundModel":
        """Return the model with another ``response`` ``(row_count,)``."""
        return replace(self, sample=replace(self.sample, response=response))

    def compute_first_stage_residuals(self, predictor: Predictor) -> Array:
        """Return the first-stage residuals ``(row_count,)`` of the endogenous part of
        ``predictor``.

        They are zero in a model without instruments.
        """
        stage, inputs = self.first_stage, self.inputs
        if stage is None:
            return np.zeros(len(self.sample))
        values = inputs.linear @ (predictor.coefficients * stage.is_endogenous)
        for index in predictor.terms.keys() & self.graph.endogenous:
            values += predictor.terms[index](inputs.covariates[index], inputs.groups.get(index))
        return (values - stage.project(values))[self.sample.pattern_index]

    def with_block(self, name: str, block: TermBlock) -> "BoundModel":
        """Return the model in which ``block`` replaces the block ``name``."""
        layout = replace(self.layouts[name], block=block)
        return replace(self, layouts=self.layouts | {name: layout})

    def with_random_penalties(self, penalties: Array) -> "BoundModel":
        """Return the model with ridge ``penalties`` ``(random_factor_count,)``."""
        return replace(self, random=self.random and replace(self.random, penalties=penalties))

    def build_residualizer(self, *extra: Array) -> Residualizer:
        """Return the residualizer of the unpenalized columns, followed by the ``extra`` columns
        ``(pattern_count, extra_count)``.
        """
        columns = np.hstack([self.unpenalized, *extra]) if extra else self.unpenalized
        weights = self.weights / self.weights.sum()
        return Residualizer(columns, weights, self.graph.intercept, self.effects)

    def describe_column(self, index: int, name: str) -> str:
        """Return the column ``name``, with the label of the term at ``index`` if that is shaped."""
        return f"{name} in {self.shaped[index].label}" if index in self.shaped else name

    def compute_min_noise_variance(self) -> float:
        """Return a lower bound on the noise variance of a row of maximum weight.

        Random effects on sparse counts can fit so many zeros that the residuals are underdispersed,
        which would inflate the effects further.
        """
        counts = self.sample.response * self.sample.weights
        if not (
            self.random and self.loss.dispersion == 1 and np.allclose(counts, counts.round(), 0)
        ):
            return 0.0
        return float(1 / self.sample.weights.max())

    def compute_response_scale(self) -> float:
        """Return the unit of ``V``: the response's standard deviation, or 1 on a link scale."""
        if not self.loss.link.is_identity:
            return 1.0
        sample = self.sample
        values = sample.response - sample.inputs.offset
        mean = np.average(values, weights=sample.weights)
        return float(np.average((values - mean) ** 2, weights=sample.weights)) ** 0.5 or 1.0


def build_bound_model(
    design: Design, sample: Sample, loss: Loss, bases: Mapping[int, BasisSpec] | None = None
) -> BoundModel:
    """Bind ``design`` to ``sample``, with ``bases`` by term index or else the formula's terms."""
    starts = np.flatnonzero(np.diff(sample.pattern_index, prepend=-1))
    inputs = sample.inputs if len(starts) == len(sample) else sample.inputs.take(starts)
    row_weights = sample.weights / sample.weights.max()
    merged = len(starts) < len(sample)
    weights = np.bincount(sample.pattern_index, row_weights) if merged else row_weights
    effects = build_fixed_effects(design, inputs)
    if bases is None:
        terms = resolve_shaped_terms(design.graph, inputs, loss)
        bases = {term_index: BasisSpec(term) for term_index, term in terms.items()}
    constraints = bind_constraints(design, sample)

    # A count with an offset must get the same basis as its rate with weights.
    basis_weights = loss.absorb_offset(weights, inputs.offset)
    row_counts = np.diff(starts, append=len(sample))
    builder = LayoutBuilder(design, inputs, basis_weights, row_counts, constraints)
    for term_index, spec in bases.items():
        builder.add_term(term_index, spec)
    signs = np.array([column.sign for column in design.columns], dtype=int)
    has_sign, linear = signs != 0, inputs.linear
    first_stage: FirstStage | None = None
    if sample.instruments is not None:
        first_stage = builder.apply_instruments(sample.instruments[starts], effects)
        linear = first_stage.project_linear(linear)
    unsigned = [(column.term_index, column.name) for column in design.columns if not column.sign]
    unpenalized = [*builder.columns, linear[:, ~has_sign] if has_sign.any() else linear]
    return BoundModel(
        design=design,
        sample=sample,
        loss=loss,
        bases=dict(bases),
        constraints=constraints,
        inputs=inputs,
        weights=weights,
        row_weights=row_weights,
        layouts=builder.layouts,
        unpenalized=np.vstack([columns.T for columns in unpenalized]).T,
        names=builder.names + unsigned,
        linear_slice=slice(len(builder.names), None),
        signs=signs,
        sign_constrained=LinearBlock(linear[:, has_sign] * signs[has_sign], nonnegative=True),
        effects=effects,
        random=build_random_effects(design, inputs, weights),
        first_stage=first_stage,
    )


def resolve_shaped_terms(graph: ModelGraph, inputs: Inputs, loss: Loss) -> dict[int, TermSpec]:
    """Return the shaped terms of ``graph`` for ``inputs`` and ``loss``, by term index."""
    terms = {index: term for index, term in enumerate(graph.terms) if isinstance(term, TermSpec)}
    if loss.quantile_level:
        terms = {index: limit_quantile_knots(term) for index, term in terms.items()}
    return {
        index: resolve_term_form(term, inputs.covariates[index]) for index, term in terms.items()
    }


def build_fixed_effects(design: Design, inputs: Inputs) -> FixedEffects | None:
    """Return the fixed-effects block on the rows of ``inputs``, or None if ``design`` has none."""
    sizes = tuple(len(effect.combinations) for effect in design.effects)
    return FixedEffects(inputs.effects, sizes) if sizes else None
