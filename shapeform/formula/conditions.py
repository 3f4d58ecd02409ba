"""Parse the constraints after ``subject to`` into linear inequalities and equalities."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from shapeform.errors import FormulaError, Span, format_list, format_suggestion
from shapeform.formula.functions import check_depth
from shapeform.formula.nodes import (
    Binary,
    Call,
    Column,
    Keyword,
    ListLiteral,
    Node,
    Number,
    Text,
    Unary,
    get_constant,
    get_identifier,
)

MAX_CONSTRAINTS = 200
COMMA_HINT = (
    "commas separate conditions, with no parentheses around them, as in: fit >= 0, fit <= 30"
)
DISJUNCTION_HINT = f"every condition must hold, so there is no 'or'; {COMMA_HINT}"
_SCALAR_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{name: getattr(math, name) for name in ("log", "exp", "sqrt")},
    "/": operator.truediv,
    "**": math.pow,
}

ColumnValue = float | str


@dataclass(frozen=True)
class ColumnSetting:
    """The ``values`` of a ``column``: one in ``fit(dose=0)``, a range or levels after ``for``."""

    column: Column
    values: tuple[ColumnValue, ...]
    span: Span | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class FitReference:
    """The fit, or its partial derivative in ``slope_column``, with ``fixed_values`` substituted."""

    slope_column: Column | None = None
    fixed_values: tuple[ColumnSetting, ...] = ()


@dataclass(frozen=True)
class Coefficient:
    """A reference ``coef(name)`` to a linear coefficient."""

    name: str
    span: Span | None = field(default=None, compare=False, repr=False)

    def make_unknown_error(self, names: Sequence[str]) -> FormulaError:
        """Return the error for a name not in ``names``, with factor levels in ``coef()`` syntax."""
        levels = [f"coef({name!r})" for name in names if name.startswith(f"{self.name}[")]
        hint = f"; name a level in quotes, choosing from {format_list(levels)}"
        hint = hint if levels else format_suggestion(self.name, names)
        return FormulaError(f"there is no coefficient {self.name!r}{hint}", self.span)


# The weight of each quantity in an affine form. The key None is the constant term.
AffineForm = dict[FitReference | Coefficient | None, float]


@dataclass(frozen=True)
class Constraint:
    """The weighted sum of ``fits`` and ``coefficients`` is at most ``rhs``, or equals it if
    ``is_equality``, over the column ``ranges``. ``text`` is the canonical source.
    """

    text: str
    fits: tuple[tuple[FitReference, float], ...]
    coefficients: tuple[tuple[Coefficient, float], ...]
    rhs: float
    is_equality: bool
    ranges: tuple[ColumnSetting, ...]
    span: Span | None = field(default=None, compare=False, repr=False)

    @property
    def settings(self) -> list[ColumnSetting]:
        return [*(setting for fit, _ in self.fits for setting in fit.fixed_values), *self.ranges]


def parse_constraints(
    clauses: Sequence[Sequence], columns: Sequence[Column] | None
) -> tuple[Constraint, ...]:
    """Return one constraint per comparison in ``clauses``; ``0 <= fit <= 1`` gives two.

    The constraints may refer only to the predictor ``columns``, which are None if not yet known.
    """
    parsed: list[Constraint] = []
    for chain, *loops in clauses:
        if len(chain) == 1:
            if isinstance(chain[0], Binary) and chain[0].operator in ("&", "|", "<=", ">=", "=="):
                raise FormulaError(
                    DISJUNCTION_HINT if chain[0].operator == "|" else COMMA_HINT, chain[0].span
                )
            raise FormulaError("a condition compares two sides with <=, >= or ==", chain[0].span)
        for node in (*chain[::2], *(part for loop in loops for part in loop)):
            check_depth(node)
        ranges = _sort_unique([_parse_range(*loop) for loop in loops])
        suffix = "".join(f" for {column} in {values}" for column, values in loops)
        for start in range(0, len(chain) - 1, 2):
            left, symbol, right = chain[start : start + 3]
            parsed.append(_build_constraint(left, symbol, right, ranges, suffix))
    if len(parsed) > MAX_CONSTRAINTS:
        raise FormulaError(f"a formula takes at most {MAX_CONSTRAINTS} conditions", parsed[-1].span)
    if columns is not None:
        for constraint in parsed:
            _check_columns(constraint, columns)
    return tuple(dict.fromkeys(parsed))


def get_constant_bounds(constraints: Iterable[Constraint]) -> tuple[float, float]:
    """Return the lower and upper bounds that ``constraints`` impose on the fit everywhere."""
    lower, upper = -math.inf, math.inf
    for constraint in constraints:
        is_on_fit = [fit for fit, _ in constraint.fits] == [FitReference()]
        if is_on_fit and not (constraint.coefficients or constraint.ranges):
            weight = constraint.fits[0][1]
            bound = constraint.rhs / weight + 0.0  # converts -0.0 to 0.0
            lower = max(lower, bound) if weight < 0 or constraint.is_equality else lower
            upper = min(upper, bound) if weight > 0 or constraint.is_equality else upper
    return lower, upper


def _build_constraint(
    left: Node, symbol: str, right: Node, ranges: tuple[ColumnSetting, ...], suffix: str
) -> Constraint:
    span = left.span | right.span if left.span and right.span else None
    if symbol not in ("<=", ">=", "=="):
        raise FormulaError(f"a condition takes <=, >= or ==, not {symbol}", span)
    difference = _add_forms(_parse_form(left), _scale_form(_parse_form(right), -1))
    form = _scale_form(difference, -1 if symbol == ">=" else 1)
    if not all(map(math.isfinite, form.values())):
        raise FormulaError("the numbers of a condition must be finite", span)
    fits = tuple((key, w) for key, w in form.items() if w and isinstance(key, FitReference))
    coefficients = tuple((key, w) for key, w in form.items() if w and isinstance(key, Coefficient))
    if not fits and not coefficients:
        raise FormulaError("this condition does not depend on fit, slope() or coef()", span)
    text = f"{left.format_operand(5)} {symbol} {right.format_operand(5)}{suffix}"
    return Constraint(text, fits, coefficients, -form.get(None, 0.0), symbol == "==", ranges, span)


def _parse_form(node: Node) -> AffineForm:
    match node:
        case Number(value):
            return {None: value}
        case Column("fit"):
            return {FitReference(): 1.0}
        case Call("fit", arguments, ()):
            return {FitReference(None, _parse_fixed_values(arguments)): 1.0}
        case Call("slope", (Column() as column, *keywords), ()):
            return {FitReference(column, _parse_fixed_values(keywords)): 1.0}
        case Call("slope"):
            raise FormulaError("slope() takes the name of a column, as in slope(age)", node.span)
        case Call("coef", (name,), ()):
            return {Coefficient(name.value if isinstance(name, Text) else name.label, name.span): 1}
        case Unary("+" | "-" as sign, operand):
            return _scale_form(_parse_form(operand), -1 if sign == "-" else 1)
        case Binary("+" | "-" as sign, left, right):
            factor = -1 if sign == "-" else 1
            return _add_forms(_parse_form(left), _scale_form(_parse_form(right), factor))
        case Binary("*", left, right):
            forms = (_parse_form(left), _parse_form(right))
            scalar, operand_form = sorted(forms, key=lambda form: set(form) != {None})
            return _scale_form(operand_form, _get_scalar(scalar, node))
        case Binary("/", left, right):
            numerator, denominator = _parse_form(left), _parse_form(right)
            return _scale_form(numerator, _evaluate_scalar("/", [{None: 1.0}, denominator], node))
        case Binary("**", left, right):
            return {None: _evaluate_scalar("**", [_parse_form(left), _parse_form(right)], node)}
        case Call(name, (argument,), ()) if name in _SCALAR_FUNCTIONS:
            return {None: _evaluate_scalar(name, [_parse_form(argument)], node)}
    message = f"a condition is made of numbers, fit, fit(x=1), slope(x) and coef(x), not {node}"
    raise FormulaError(message, node.span)


def _add_forms(first: AffineForm, second: AffineForm) -> AffineForm:
    return {key: first.get(key, 0.0) + second.get(key, 0.0) for key in first | second}


def _scale_form(form: AffineForm, factor: float) -> AffineForm:
    return {key: factor * weight for key, weight in form.items()}


def _get_scalar(form: AffineForm, node: Node) -> float:
    if set(form) != {None}:
        message = "a condition must be linear: fit, slope() and coef() can only be added, and "
        raise FormulaError(message + "multiplied by numbers", node.span)
    return form[None]


def _evaluate_scalar(name: str, forms: Sequence[AffineForm], node: Node) -> float:
    numbers = [_get_scalar(form, node) for form in forms]
    try:
        return _SCALAR_FUNCTIONS[name](*numbers)
    except (ArithmeticError, ValueError):
        raise FormulaError(f"{node} is infinite or undefined", node.span) from None


def _parse_fixed_values(arguments: Sequence[Node]) -> tuple[ColumnSetting, ...]:
    settings = []
    for node in arguments:
        if not isinstance(node, Keyword):
            raise FormulaError("name a column and its value, as in fit(dose=0)", node.span)
        column = Column(node.name, span=node.span)
        settings.append(ColumnSetting(column, (_parse_value(node.value),), node.span))
    return _sort_unique(settings)


def _parse_range(column: Node, values: Node) -> ColumnSetting:
    if not isinstance(column, Column) or not isinstance(values, ListLiteral) or not values.items:
        span = values.span if isinstance(column, Column) else column.span
        raise FormulaError("write a range as in: for age in [50, 80]", span)
    return ColumnSetting(column, tuple(map(_parse_value, values.items)), values.span)


def _sort_unique(settings: Sequence[ColumnSetting]) -> tuple[ColumnSetting, ...]:
    by_name: dict[str, ColumnSetting] = {}
    for setting in settings:
        if by_name.setdefault(setting.column.name, setting) is not setting:
            raise FormulaError(f"{setting.column} is given twice", setting.column.span)
    return tuple(by_name[name] for name in sorted(by_name))


def _parse_value(node: Node) -> ColumnValue:
    if isinstance(node, Text):
        return node.value
    if get_identifier(node) in ("True", "False"):
        return float(get_identifier(node) == "True")
    number = get_constant(node)
    if number is None or not math.isfinite(number):
        raise FormulaError(f"a value must be a number or quoted text, not {node}", node.span)
    return number


def _check_columns(constraint: Constraint, columns: Sequence[Column]) -> None:
    slope_columns = [fit.slope_column for fit, _ in constraint.fits if fit.slope_column]
    for column in (*slope_columns, *(setting.column for setting in constraint.settings)):
        if column not in columns:
            hint = format_suggestion(column.name, [predictor.name for predictor in columns])
            raise FormulaError(f"no term reads a column {column.name!r}{hint}", column.span)
