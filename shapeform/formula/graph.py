"""The model graph: a response, its terms and its fixed effects."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from shapeform.errors import Span
from shapeform.formula.conditions import Constraint
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Column, Node, get_function_name

Product = tuple[Node, ...]

MANY_COVARIATES = 5  # from this count, a tabular term has triples and its own missing indicators


def format_product(product: Product) -> str:
    """Return the factors of ``product`` joined by colons, as in ``a:b``."""
    return ":".join(factor.format_operand(10) for factor in product)


@dataclass(frozen=True)
class KnotSpacing:
    """Knot ``rule`` of one covariate: all values, ``count`` equal bins or ``count`` quantiles.

    ``is_shared`` marks a rule that the formula gave once for all covariates, and not in a list.
    """

    rule: Literal["all", "bins", "knots"]
    count: int = 0
    is_shared: bool = field(default=False, compare=False, repr=False)


@dataclass(frozen=True)
class Linear:
    """An ordinary term or ``lin(...)``: ``products`` with ``signs`` (0 if unconstrained)."""

    label: str
    products: tuple[Product, ...]
    signs: tuple[int, ...]
    span: Span | None = field(default=None, compare=False, repr=False)

    @property
    def expressions(self) -> tuple[Node, ...]:
        return tuple(factor for product in self.products for factor in product)

    def describe(self) -> list[str]:
        if self.label == format_product(self.products[0]):
            return []
        descriptions = {0: "linear", 1: "linear, increasing", -1: "linear, decreasing"}
        pairs = zip(self.products, self.signs)
        return [f"{format_product(product)}: {descriptions[sign]}" for product, sign in pairs]


@dataclass(frozen=True)
class Traits:
    """Properties of a kind of term, which other modules query instead of its name."""

    curvature: int = 0  # default for a covariate without a curvature flag
    direction: int = 0
    is_piecewise_constant: bool = False  # the function is piecewise constant, so it has no slopes
    has_total_shape: bool = False  # the shape also holds for differences along the other covariates
    has_joint_curvature: bool = False  # the curvature holds along every line, not only the axes
    limits_order: bool = False  # no interaction has more than ``s`` covariates
    needs_bound: bool = False  # without ``V`` the fit would interpolate the data
    always_smooth: bool = False  # there is no unpenalized variant
    is_nonconvex: bool = False  # fitted by nonconvex search, so its edf is unknown
    is_tabular: bool = False  # takes a whole table: factors, ``.`` and hundreds of covariates
    note: str = ""  # for the summary
    interaction_note: str = ""  # for the summary, if ``s`` is above 1


@dataclass(frozen=True)
class TermSpec:
    """A shaped term as the formula gives it, with defaults resolved. It holds no fitted state.

    ``curvature`` (-1 concave, 1 convex), ``direction`` (1 increasing, -1 decreasing) and
    ``spacing`` have one entry per ``x``; 0 means unconstrained. ``V`` is None, ``"cv"`` or the
    candidate bounds. ``smooth`` multiplies the selected penalties, and is None if unpenalized.
    ``interactions`` has the sorted covariate indices of each listed interaction, if any are listed.
    ``kind`` is for display; code queries ``traits``. Under ``pooled``, the factor of ``by=`` is
    ``pooled_by`` and not ``by``: the term is the common curve, and a `Deviation` follows it.

    A design sets two fields. ``level_counts`` is empty without an unordered factor, and otherwise
    has each covariate's level count, or 0 for a number or an ordered factor. ``indicator_columns``
    names the columns whose ``isna`` ends ``x`` under ``missing="indicator"``.
    """

    label: str
    kind: str
    x: tuple[Node, ...]
    z: tuple[Node, ...] = ()
    by: Node | None = None
    pooled_by: Node | None = None
    curvature: tuple[int, ...] = ()
    direction: tuple[int, ...] = ()
    mode_shape: str | None = None  # unimodal, ushaped or sigmoid
    s: int = 1
    spacing: tuple[KnotSpacing, ...] | None = None
    V: tuple[float, ...] | Literal["cv"] | None = None
    smooth: float | None = None
    interactions: tuple[tuple[int, ...], ...] | None = None
    level_counts: tuple[int, ...] = ()
    indicator_columns: tuple[str, ...] = ()
    traits: Traits = field(default=Traits(), repr=False)
    span: Span | None = field(default=None, compare=False, repr=False)

    @property
    def covariates(self) -> tuple[Node, ...]:
        return self.x + self.z

    @property
    def expressions(self) -> tuple[Node, ...]:
        return self.covariates + ((self.by,) if self.by else ())

    @property
    def has_fixed_knots(self) -> bool:
        """Whether the formula or the term's deviations determine its main effects' knots."""
        return bool(self.spacing or self.pooled_by)

    @property
    def is_exclusive(self) -> bool:
        """Whether the term must be the only one in its model."""
        return False

    def describe(self) -> list[str]:
        lines = []
        counts = self.level_counts or (0,) * len(self.x)
        for node, curvature, sign, count in zip(self.x, self.curvature, self.direction, counts):
            flags = [("", "convex", "concave")[curvature], ("", "increasing", "decreasing")[sign]]
            flags.append(f"a factor of {count:,} levels" if count else self.mode_shape or "")
            default = "periodic" if get_function_name(node) == "cyclic" else "any shape"
            lines.append(f"{node.caption}: {', '.join(filter(None, flags)) or default}")
        lines += [f"{node.caption}: linear, interacts" for node in self.z]
        if self.pooled_by:
            lines.append(f"{self.pooled_by.label}: a shrunk curve of this shape for each level")
        return lines + ([f"{self.by.label}: one function for each level"] if self.by else [])


@dataclass(frozen=True)
class MaxMinSpec(TermSpec):
    """A ``maxmin`` term: ``K`` groups of ``L`` planes, or ``pieces`` segments of one covariate.

    The rule ``select`` chooses the sizes that are None. ``average`` counts the replicate fits, and
    ``truncate`` bounds the absolute value of predictions.
    """

    K: int | None = None
    L: int | tuple[int, ...] | None = None
    pieces: int | None = None
    select: str = "validate"
    average: int = 1
    truncate: float | None = None

    @property
    def is_exclusive(self) -> bool:
        return self.truncate is not None or self.select == "split"


@dataclass(frozen=True)
class Random:
    """``re(...)``: a random intercept for each combination of levels of the factors ``product``,
    and a random slope in each of ``slopes``.
    """

    label: str
    product: Product
    span: Span | None = field(default=None, compare=False, repr=False)
    slopes: tuple[Node, ...] = ()
    kind = "re"

    @property
    def expressions(self) -> tuple[Node, ...]:
        return self.product + self.slopes

    def describe(self) -> list[str]:
        lines = [f"{format_product(self.product)}: a shrunk effect for each level"]
        return lines + [f"{node}: a shrunk slope for each level" for node in self.slopes]


@dataclass(frozen=True)
class Deviation(Random):
    """The levels' deviations from the terms that are pooled by the one factor in ``product``.

    ``slopes`` has those terms' covariates, each of which gets a spline and not only a slope.
    """

    def describe(self) -> list[str]:
        return [f"{node.caption}: a shrunk spline for each level" for node in self.slopes]


Term = Linear | TermSpec | Random


@dataclass(frozen=True)
class Wildcard:
    """A formula's unexpanded ``.``, without the ``excluded`` columns and with those that the
    options of its term have ``named``. ``expand`` returns the graph with given nodes in its place.
    """

    excluded: tuple[Column, ...]
    named: tuple[Column, ...]
    expand: Callable[[tuple[Node, ...]], "ModelGraph"] = field(compare=False, repr=False)


@dataclass(frozen=True)
class ModelGraph:
    """A parsed formula. It prints as a tree, and both that and ``text`` parse back to it."""

    response: Node
    terms: tuple[Term, ...]
    intercept: bool = True
    effects: tuple[Product, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    endogenous: range = range(0)  # indices of the endogenous terms, which come last
    instruments: tuple[Linear, ...] = ()
    wildcard: Wildcard | None = None  # None once the formula is bound to data
    is_centered: bool = False  # the loss absorbs the intercept, so the fit has mean zero

    @property
    def text(self) -> str:
        labels = [term.label for term in self.terms if not isinstance(term, Deviation)]
        count = len(labels) - len(self.endogenous)
        summands = ([] if self.intercept else ["0"]) + labels[:count]
        effects = " + ".join(map(format_product, self.effects))
        rhs = " + ".join(summands or ["1"]) + (f" | {effects}" if effects else "")
        if self.instruments:
            instruments = " + ".join(term.label for term in self.instruments)
            rhs += f" | {' + '.join(labels[count:])} ~ {instruments}"
        if self.constraints:
            rhs += " subject to " + ", ".join(constraint.text for constraint in self.constraints)
        return f"{self.response.format_operand(5)} ~ {rhs}"

    @property
    def reports_intercept(self) -> bool:
        """False under fixed effects, where the intercept is only their mean, and if centered."""
        return self.intercept and not self.effects and not self.is_centered

    @property
    def shaped(self) -> list[TermSpec]:
        return [term for term in self.terms if isinstance(term, TermSpec)]

    @property
    def expressions(self) -> list[Node]:
        """The expressions of the right-hand side."""
        term_nodes = [node for term in self.terms for node in term.expressions]
        return term_nodes + [factor for effect in self.effects for factor in effect]

    @property
    def effect_products(self) -> list[Product]:
        """The factors of each fixed effect, then of each random effect."""
        return [*self.effects, *(term.product for term in self.random.values())]

    @property
    def groupings(self) -> list[Node]:
        """The factors of ``by=``, and of the random and the fixed effects."""
        products = [*(term.product for term in self.random.values()), *self.effects]
        by = [term.by for term in self.shaped if term.by]
        return by + [node for product in products for node in product]

    @property
    def instrument_expressions(self) -> list[Node]:
        """The expressions of the instruments, which fitting reads and prediction does not."""
        return [node for term in self.instruments for node in term.expressions]

    @property
    def random(self) -> dict[int, Random]:
        """The random effects, by term index."""
        return {index: term for index, term in enumerate(self.terms) if isinstance(term, Random)}

    def get_pooled_terms(self, deviation: Random) -> dict[int, TermSpec]:
        """Return the terms that ``deviation`` deviates from, by term index."""
        terms = ((i, term) for i, term in enumerate(self.terms) if isinstance(term, TermSpec))
        return {i: term for i, term in terms if (term.pooled_by,) == deviation.product}

    @property
    def predictors(self) -> list[Column]:
        """The columns that the right-hand side reads."""
        return get_input_columns(*self.expressions)

    def format_tree(self, notes: dict[str, list[str]] | None = None) -> str:
        """Return the formula, then its tree as comments, with any ``notes`` by term label."""
        branches: list[tuple[str, list[str]]] = [(f"response {self.response}", [])]
        branches += [("intercept", [])] * self.intercept
        branches += [(t.label, t.describe() + (notes or {}).get(t.label, [])) for t in self.terms]
        branches += [(f"fixed effects {format_product(effect)}", []) for effect in self.effects]
        branches += [(f"instrument {term.label}", []) for term in self.instruments]
        branches += [(f"subject to {constraint.text}", []) for constraint in self.constraints]
        lines = []
        for position, (heading, leaves) in enumerate(branches, 1):
            is_last = position == len(branches)
            lines.append(("`- " if is_last else "|- ") + heading)
            lines += [("   " if is_last else "|  ") + "   " + leaf for leaf in leaves]
        return "\n".join([self.text, *("# " + line.replace("\n", " ") for line in lines)])

    def __str__(self) -> str:
        return self.format_tree()

    def __repr__(self) -> str:
        return self.format_tree()
