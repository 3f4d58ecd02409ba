"""Build one block per shaped term and level of ``by``, and lay out their unpenalized columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shapeform.arrays import Array
from shapeform.data.design import Design, Inputs, get_group_key
from shapeform.data.deviations import get_pooled_breaks
from shapeform.design.bound_constraint import BoundConstraint, extend_domain
from shapeform.design.first_stage import FirstStage, SmoothBasis
from shapeform.errors import DataError
from shapeform.formula import TermSpec
from shapeform.program.linear_blocks import FixedEffects
from shapeform.program.row_mapping import Rows, RowSubsetBlock
from shapeform.terms import build_term_blocks
from shapeform.terms.base import TermBlock
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.smooth import SmoothBlock
from shapeform.terms.smooth.sizing import is_product_term

MAX_LEVELS = 100  # of `by`; each level adds a block to the program


@dataclass(frozen=True)
class TermLayout:
    """A ``block``, its ``term_index``, and its slice of the ``unpenalized`` columns.

    ``constant_index`` is the column of the level's constant, which the first level lacks.
    ``patterns`` are the covariate patterns of the level, or None for all. A block that is
    ``projected`` on instruments, or whitened, has values at every pattern.
    """

    block: TermBlock
    term_index: int
    unpenalized: slice
    constant_index: int | None = None
    patterns: Array | None = None
    projected: bool = False

    @property
    def support(self) -> Array | None:
        """The patterns at which the block has values, or None for all."""
        return None if self.projected else self.patterns

    @property
    def pattern_selector(self) -> Array | slice:
        return slice(None) if self.support is None else self.support

    def scatter(self, values: Rows, pattern_count: int) -> Rows:
        """Expand ``values`` from the block's rows to ``pattern_count`` rows, with zero fill."""
        if self.support is None:
            return values
        return RowSubsetBlock(self.block, self.support, pattern_count).scatter_rows(values)


class LayoutBuilder:
    """Collects ``layouts`` by block name, and the unpenalized ``columns`` with their ``names``."""

    def __init__(
        self,
        design: Design,
        inputs: Inputs,
        weights: Array,
        row_counts: Array,
        constraints: Sequence[BoundConstraint],
    ) -> None:
        """``inputs``, ``weights`` and ``row_counts`` have one row per covariate pattern."""
        self.design, self.inputs, self.weights = design, inputs, weights
        self.pattern_sizes, self.constraints = row_counts, constraints
        self.names: list[tuple[int, str]] = [(-1, "Intercept")] * design.graph.intercept
        self.columns = [np.ones((len(weights), len(self.names)))]
        self.layouts: dict[str, TermLayout] = {}

    def add_term(self, index: int, spec: BasisSpec) -> None:
        """Add the blocks and unpenalized columns of ``spec`` at the formula's ``index``."""
        x, term = self.inputs.covariates[index], spec.term
        breaks = get_pooled_breaks(term, self.design.states) if term.pooled_by else ()
        spec = replace(spec, pattern_sizes=self.pattern_sizes, pooled_breaks=breaks)
        # Zero-weight rows extend the term's domain to constrained points outside the data.
        extending = [
            bound
            for bound in self.constraints
            if bound.condition.is_equality or spec.extends_domain
        ]
        corners = extend_domain(extending, index, x) if extending else x[:0]
        extended_x = np.vstack([x, corners]) if len(corners) else x
        weights = np.append(self.weights, np.zeros(len(corners)))
        if term.by is None:
            (block,) = build_term_blocks(spec, extended_x, weights, [np.arange(len(x))])
            span = self._add(index, block.unpenalized_columns, block.unpenalized_names)
            self.layouts[term.label] = TermLayout(block, index, span)
            return
        levels, codes = self.design.levels[get_group_key(term.by)], self.inputs.groups[index]
        parts = _split_by_level(term, levels, codes, x)
        for code, block in enumerate(build_term_blocks(spec, extended_x, weights, parts)):
            rows, tag, constant = parts[code], f"{term.by.label}[{levels[code]}]", None
            if code:
                constant = self._add(index, np.equal(codes, code)[:, None], [tag]).start
            columns = RowSubsetBlock(block, rows, len(x)).scatter_rows(block.unpenalized_columns)
            span = self._add(index, columns, [f"{name}:{tag}" for name in block.unpenalized_names])
            name = f"{term.label}[{levels[code]!r}]"
            self.layouts[name] = TermLayout(block, index, span, constant, rows)

    def apply_instruments(self, instruments: Array, effects: FixedEffects | None) -> FirstStage:
        """Build the first stage from ``instruments`` ``(pattern_count, instrument_count)``, and
        project the endogenous blocks and their unpenalized columns.
        """
        blocks, bases = {}, {}
        for name, layout in self.layouts.items():
            if not isinstance(layout.block, SmoothBlock):
                raise DataError(f"{name} has too many knots to be smooth, which instruments need")
            blocks[name] = layout.block
            basis_matrix = layout.scatter(
                layout.block.basis_matrix.explicit_matrix, len(self.weights)
            )
            bases[name] = SmoothBasis(layout.term_index, basis_matrix)
        stage = FirstStage(self.design, self.inputs, instruments, bases, self.weights, effects)
        unpenalized = np.hstack(self.columns)
        for name, layout in self.layouts.items():
            if layout.term_index in self.design.graph.endogenous:
                block = blocks[name].with_basis_matrix(stage.project(bases[name].basis_matrix))
                self.layouts[name] = replace(layout, block=block, projected=True)
                unpenalized[:, layout.unpenalized] = block.unpenalized_columns
        self.columns = [unpenalized]
        return stage

    def _add(self, term_index: int, columns: Array, names: list[str]) -> slice:
        self.columns.append(columns)
        self.names += [(term_index, name) for name in names]
        return slice(len(self.names) - len(names), len(self.names))


def _split_by_level(
    term: TermSpec, levels: Sequence[object], codes: Array, x: Array
) -> list[Array]:
    """Return the pattern indices of each level of ``by``. Raise if a level has too few."""
    if len(levels) > MAX_LEVELS:
        raise DataError(
            f"by={term.by} has {len(levels):,} levels; the limit is {MAX_LEVELS}. Group them, "
            "for example with cut()"
        )
    parts = [np.flatnonzero(codes == code) for code in range(len(levels))]
    if is_product_term(term) and all(map(len, parts)):  # every column is penalized
        return parts
    for level, rows in zip(levels, parts):
        unique_count = len(np.unique(x[rows], axis=0))
        pairs = zip(term.covariates, x[rows].T)
        constant = [node.label for node, values in pairs if len(rows) and np.ptp(values) == 0]
        if constant or unique_count <= x.shape[1]:
            cause = f"it has {unique_count} distinct rows"
            if constant:
                cause = f"{constant[0]} is constant in it"
            raise DataError(
                f"level {level!r} of {term.by} is too small for {term.label}: {cause}. Merge "
                "it with another level, or filter it out"
            )
    return parts
