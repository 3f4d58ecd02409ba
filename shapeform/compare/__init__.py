"""Compare models on held-out rows: config, splits, runner, results and report."""

from shapeform.compare.runner import compare
from shapeform.compare.study import Study

__all__ = ["Study", "compare"]
