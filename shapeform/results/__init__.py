"""Fit results: predictions, summaries, plots and saved models."""

from shapeform.results.loading import load
from shapeform.results.nested import compare_nested
from shapeform.results.quantiles import Quantiles
from shapeform.results.results import Results
from shapeform.results.table import summary_table

__all__ = ["Quantiles", "Results", "compare_nested", "load", "summary_table"]
