"""Read data files as frames. Rows are labeled by their line in the file, for error messages."""

from shapeform.data.files.column_usage import ColumnUse, DataRequirements, get_prediction_uses
from shapeform.data.files.source import OPTIONS, Source

__all__ = ["OPTIONS", "ColumnUse", "DataRequirements", "Source", "get_prediction_uses"]
