"""Exception classes, and helpers that validate options and format error messages."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

_EXCERPT_LENGTH = 120  # a longer formula or term is abbreviated in a message
_CONTEXT_LENGTH = 30  # characters retained on each side of an error, and at the start of a term
_TOKEN = re.compile(r"`[^`\n]*`|\w\(|[][(),\n]")
_MIN_SIMILARITY = 0.7  # empirical: the difflib ratio from which a choice is suggested


@dataclass(frozen=True)
class Span:
    """The character range ``[start, end)`` of the formula text ``source``."""

    source: str
    start: int
    end: int

    def __or__(self, other: "Span") -> "Span":
        return Span(self.source, min(self.start, other.start), max(self.end, other.end))

    def format_excerpt(self) -> str:
        """Return an excerpt of ``source`` with carets under this span."""
        start, end = 0, len(self.source)
        if end > _EXCERPT_LENGTH:
            start = max(0, self.start - _CONTEXT_LENGTH)
            end = min(end, self.end + _CONTEXT_LENGTH, self.start + 2 * _CONTEXT_LENGTH)
        prefix, suffix = "..." * (start > 0), "..." * (end < len(self.source))
        excerpt = "".join(char if char.isprintable() else " " for char in self.source[start:end])
        width = max(1, min(self.end, end) - self.start)
        indent = " " * (len(prefix) + self.start - start)
        return f"    {prefix}{excerpt}{suffix}\n    {indent}{'^' * width}"


class ShapeformError(Exception):
    """Base class of all exceptions that shapeform raises deliberately."""

    def __str__(self) -> str:
        return abbreviate_calls(super().__str__())


class FormulaError(ShapeformError, ValueError):
    """The formula has a syntax error or specifies an invalid model."""

    def __init__(self, message: str, span: Span | None = None) -> None:
        super().__init__(f"{message}\n{span.format_excerpt()}" if span else message)
        self.span = span


class DataError(ShapeformError, ValueError):
    """The data or an input file are invalid for the model."""


class InvalidRowsError(DataError):
    """Some rows are invalid for a ``reason``, such as "log(x) is undefined".

    ``example`` has the values of one such row. ``cause`` is the message without the ``advice``,
    which does not apply to every caller.
    """

    def __init__(self, cause: str, reason: str = "", example: str = "", advice: str = "") -> None:
        super().__init__(f"{cause}. {advice}" if advice else cause)
        self.cause, self.reason, self.example = cause, reason, example


class UnknownColumnError(FormulaError, DataError):
    """The formula names a column that is not in the data; either may be wrong."""


class SolveError(ShapeformError, RuntimeError):
    """No solution satisfied the optimality conditions."""


class SeparationError(DataError):
    """Complete or quasi-complete separation: the likelihood has no finite maximizer."""


class ExtremeValuesError(SolveError, DataError):
    """The solver failed because a covariate has extreme values."""


class ConfigError(ShapeformError, ValueError):
    """An option or a study's configuration is invalid."""


class OutOfMemoryError(ShapeformError, MemoryError):
    """The operation needs more memory than this process can allocate."""


@contextmanager
def translate_memory_error(operation: str) -> Iterator[None]:
    """Convert MemoryError to an `OutOfMemoryError` that names ``operation``. Also a decorator."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(
            f"not enough memory for {operation}; use fewer rows, columns or knots, or absorb a "
            "factor with many levels as a fixed effect: y ~ x | firm"
        ) from error


def abbreviate_calls(text: str) -> str:
    """Return ``text`` with each long call reduced to its first arguments: ``spline(a, b, ...)``.

    The label of a term with many covariates would otherwise hide the cause of an error.
    """
    parts, consumed = [], 0
    start, depth, cut = 0, 0, 0  # of the outermost call; ``cut`` follows the last retained comma
    for token in _TOKEN.finditer(text):
        symbol = token[0][-1]
        if symbol == "\n":
            depth = 0
        elif not depth:
            if symbol == "(" and len(token[0]) > 1:
                start, depth, cut = token.end(), 1, 0
        elif symbol == ",":
            if depth == 1 and (not cut or token.end() - start <= _CONTEXT_LENGTH):
                cut = token.end()
        else:
            depth += (symbol in "([") - (symbol in ")]")
            if not depth and cut and token.start() - start > _EXCERPT_LENGTH:
                parts.append(f"{text[consumed:cut]} ...")
                consumed = token.start()
    return "".join([*parts, text[consumed:]])


def format_suggestion(name: object, choices: Iterable[str]) -> str:
    """Return a message suffix with the closest of ``choices`` to ``name``, or else all of them."""
    spellings = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(str(name).lower()[:100], spellings, n=1, cutoff=_MIN_SIMILARITY)
    if matches:
        return f"; did you mean {spellings[matches[0]]!r}?"
    return f"; choose from {format_list(spellings.values(), 12)}" if spellings else ""


def format_list(items: Iterable[object], max_count: int = 5) -> str:
    """Format up to ``max_count`` of ``items`` for a message, as in ``a, b and 3 more``."""
    labels = [str(item) for item in items]
    if len(labels) > max_count:
        labels = [*labels[:max_count], f"{len(labels) - max_count:,} more"]
    return " and ".join(filter(None, [", ".join(labels[:-1]), *labels[-1:]]))


def check_choice(option: str, value: object, choices: Iterable[str]) -> None:
    """Raise `ConfigError`, naming ``option``, unless ``value`` is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"unknown {option} {value!r}{format_suggestion(value, choices)}")


def check_alpha(alpha: float) -> None:
    """Raise `ConfigError` unless the significance level ``alpha`` is a float in (0, 1)."""
    if not isinstance(alpha, float) or not 0 < alpha < 1:
        raise ConfigError(f"alpha must lie between 0 and 1, such as 0.05 for 95%, not {alpha!r}")


def import_optional(module: str, extra: str) -> ModuleType:
    """Import ``module``, or raise a `ConfigError` that names the ``extra`` that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"this needs the package {module.split('.')[0]}, which comes with shapeform's "
            f"'{extra}' extra: run pip install \".[{extra}]\" in the shapeform directory"
        ) from error
