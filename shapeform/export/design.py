"""The saved form of a design: the formula, and what was learned from the training rows."""

import math
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer

from shapeform.data.covariate_factors import with_level_counts
from shapeform.data.dates import ColumnType
from shapeform.data.design import Design
from shapeform.data.effects import Effect
from shapeform.data.factors import Level
from shapeform.data.imputation import Fill
from shapeform.data.indicators import with_indicator_covariates
from shapeform.data.linear import LinearColumn
from shapeform.formula import parse_offset
from shapeform.formula.nodes import Column, Node
from shapeform.terms import parse
from shapeform.terms.saved import Attribute, Ints, Saved


def _serialize_level(level: Level) -> Level | dict[str, str]:
    """JSON has no infinity, and the string ``"inf"`` is a different level, so tag the float."""
    return {"float": str(level)} if isinstance(level, float) and math.isinf(level) else level


def _deserialize_level(value: Any) -> Any:
    return float(value["float"]) if value in ({"float": "inf"}, {"float": "-inf"}) else value


SavedLevel = Annotated[
    Level, BeforeValidator(_deserialize_level), PlainSerializer(_serialize_level, Any)
]


class SavedFactorColumn(Saved):
    """One factor of a linear column, and which of its levels or basis columns."""

    factor: str
    column: int

    def restore(self) -> tuple[str, int]:
        return self.factor, self.column


class SavedColumn(Saved, runtime_type=LinearColumn):
    name: str
    term: Annotated[int, Attribute("term_index")]
    sign: int
    picks: Annotated[list[SavedFactorColumn], Attribute("components")]


class SavedEffect(Saved):
    levels: list[list[SavedLevel]]
    combinations: Ints

    def restore(self) -> Effect:
        return Effect(levels=tuple(self.levels), combinations=self.combinations)


class SavedColumnType(Saved, runtime_type=ColumnType):
    holds: Annotated[str, Attribute("kind")]
    zone: str | None
    order: list[SavedLevel] = Field(default_factory=list)
    boolean: bool = False


class SavedFill(Saved, runtime_type=Fill):
    typical: SavedLevel
    level: SavedLevel


class SavedDesign(Saved):
    formula: str
    columns: list[SavedColumn]
    levels: dict[str, list[SavedLevel]]
    states: dict[str, dict[str, Any]]
    offset: str | None  # a column's name, which need not be one that a formula could spell
    offset_expression: str | None = None
    effects: list[SavedEffect]
    types: dict[str, SavedColumnType]
    random: list[SavedEffect] = Field(default_factory=list)
    fills: dict[str, SavedFill] = Field(default_factory=dict)
    indicators: dict[str, list[str]] = Field(default_factory=dict)  # columns, by term label

    @classmethod
    def derive_fields(cls, design: Design) -> dict[str, Any]:
        offset = design.offset
        return {
            "formula": design.graph.text,
            "offset": offset.name if isinstance(offset, Column) else None,
            "offset_expression": None if isinstance(offset, Column | None) else str(offset),
            "indicators": {
                term.label: list(term.indicator_columns)
                for term in design.graph.shaped
                if term.indicator_columns
            },
        }

    def _restore_offset(self) -> Node | None:
        if self.offset_expression:
            return parse_offset(self.offset_expression, ())
        return Column(self.offset) if self.offset else None

    def restore(self) -> Design:
        graph = with_indicator_covariates(parse(self.formula), self.indicators)
        derived = ("formula", "indicators", "levels", "states", "offset", "offset_expression")
        return Design(
            graph=with_level_counts(graph, self.levels),
            levels=self.levels,
            states=self.states,
            offset=self._restore_offset(),
            **self.restore_attributes(*derived),
        )
