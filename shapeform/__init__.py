"""Regression with known shapes.

>>> import shapeform as sf
>>> res = sf.fit("y ~ tc(x, smooth=none)", {"x": [0, 1, 2, 3], "y": [0, 2, 3, 3]})
>>> res.predict({"x": [1.5]}).round(6).tolist()
[2.5]
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shapeform.errors import ConfigError, DataError, FormulaError, ShapeformError, SolveError

if TYPE_CHECKING:
    from shapeform import datasets
    from shapeform.compare import Study, compare
    from shapeform.estimator import ShapeClassifier as ShapeClassifier
    from shapeform.estimator import ShapeRegressor as ShapeRegressor
    from shapeform.model import Model, fit
    from shapeform.results import Quantiles, Results, compare_nested, load, summary_table
    from shapeform.terms import parse

__version__ = "0.3.0"
__all__ = [
    "ConfigError",
    "DataError",
    "FormulaError",
    "Model",
    "Quantiles",
    "Results",
    "ShapeformError",
    "SolveError",
    "Study",
    "compare",
    "compare_nested",
    "datasets",
    "fit",
    "load",
    "parse",
    "summary_table",
]

# Names load on first use, so that `shapeform --help` imports no numerical library.
_LAZY_MODULES = {
    "parse": "terms",
    **dict.fromkeys(("Model", "fit"), "model"),
    **dict.fromkeys(("Quantiles", "Results", "compare_nested", "load", "summary_table"), "results"),
    **dict.fromkeys(("Study", "compare"), "compare"),
    **dict.fromkeys(("ShapeClassifier", "ShapeRegressor"), "estimator"),
}


class _MissingExtraError(ConfigError, AttributeError):
    """An optional dependency is missing. ``hasattr`` and ``help`` catch only AttributeError."""


def __getattr__(name: str) -> Any:
    if name == "datasets":
        return import_module("shapeform.datasets")
    if name in _LAZY_MODULES:
        try:
            return getattr(import_module(f"shapeform.{_LAZY_MODULES[name]}"), name)
        except ConfigError as error:
            raise _MissingExtraError(f"shapeform.{name}: {error}") from error
    raise AttributeError(f"module 'shapeform' has no attribute {name!r}")


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage compare would bind it here and shadow the function compare.
        if not (name in _LAZY_MODULES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # joblib and Dask pickle the modules that a user's function refers to.
        return import_module, (self.__name__,)


sys.modules[__name__].__class__ = _Package


def __dir__() -> list[str]:
    return [*__all__, "ShapeClassifier", "ShapeRegressor"]  # these need an extra
