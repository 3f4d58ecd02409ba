"""A fit as an SQL query. sqlglot does the quoting and the dialects."""

from shapeform.export.sql.predictor import build_class_columns, build_prediction
from shapeform.export.sql.query import Query
from shapeform.export.sql.values import build_exp

__all__ = ["Query", "build_class_columns", "build_exp", "build_prediction"]
