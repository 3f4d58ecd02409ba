"""Read a data file or a named data set."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from shapeform import datasets
from shapeform.data.files import cells, delimited, headers, parquet, stata, workbooks
from shapeform.data.files.column_usage import ColumnUse, DataRequirements
from shapeform.data.files.date_parsing import ORDERS
from shapeform.data.sample import filter_rows
from shapeform.errors import ConfigError, DataError, ShapeformError, check_choice

_FORMATS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".dta": "stata",
}
# The formats to which each option applies.
OPTIONS = {
    "sep": ("text",),
    "decimal": ("text", "workbook"),
    "date_order": ("text", "workbook"),
    "encoding": ("text",),
    "sheet": ("workbook",),
}


class Contents(NamedTuple):
    """The parsed ``data``, the ``raw`` table, and the line of a dropped ``total_row``."""

    data: pd.DataFrame
    raw: pd.DataFrame
    total_row: int | None = None


@dataclass(frozen=True)
class Source:
    """The ``name`` of a file or data set, and the options for parsing it."""

    name: str
    sep: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    @property
    def format(self) -> str:
        if self.name.startswith("dataset:"):
            return "dataset"
        return _FORMATS.get(Path(self.name).suffix.lower(), "text")

    def read(self, columns: Collection[str], directory: Path = Path()) -> Contents:
        """Read all rows, relative to ``directory``. ``columns`` are names, or map names to uses."""
        self._check_options()
        uses = (
            dict(columns) if isinstance(columns, Mapping) else dict.fromkeys(columns, ColumnUse.ANY)
        )
        if self.format in ("text", "workbook"):
            return self._read_untyped(directory / self.name, uses)
        with self._translate_errors():
            frame = self._read_typed(directory / self.name, uses)
        return Contents(frame, frame)

    def read_training(self, required: DataRequirements, directory: Path = Path()) -> Contents:
        """Read the rows that pass the ``required`` filter, and check them for data entry errors."""
        contents = self.read(required.excluded_uses | required.uses, directory)
        initial_uses = required.uses
        if required.offset and required.offset not in contents.data.columns:
            required = replace(required, uses=required.with_offset_expression())
        required = required.with_wildcard_columns(contents.data.columns)
        if required.uses != initial_uses:
            contents = self.read(required.excluded_uses | required.uses, directory)
        data = filter_rows(contents.data, required.where)
        is_untyped = self.format in ("text", "workbook")
        for index, (name, column) in enumerate(data.items()):
            use = required.uses.get(name)
            if is_untyped and (
                use == ColumnUse.NUMBERS
                or (name in required.implicit_factors and use == ColumnUse.ANY)
            ):
                cells.check_numeric_column(contents.data.iloc[:, index], column)
            if name in required.implicit_factors:
                cells.check_level_spellings(column)
        return contents._replace(data=data)

    def _check_options(self) -> None:
        for option, formats in OPTIONS.items():
            if getattr(self, option) is not None and self.format not in formats:
                raise ConfigError(f"the option {option} does not apply to {self.name}")
        if self.decimal is not None:
            check_choice("decimal mark", self.decimal, (".", ","))
        if self.date_order is not None:
            check_choice("date order", self.date_order, ORDERS)

    def _read_typed(self, path: Path, uses: dict[str, ColumnUse]) -> pd.DataFrame:
        """Read a format that stores column types."""
        if self.format == "dataset":
            return datasets.load(self.name.removeprefix("dataset:"))
        content = path.read_bytes()
        frame = stata.read(content, uses) if self.format == "stata" else parquet.read(content, uses)
        return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))

    def _read_untyped(self, path: Path, uses: dict[str, ColumnUse]) -> Contents:
        """Read and parse a delimited file or a workbook."""
        with self._translate_errors():
            if self.format == "workbook":
                grid, sep = workbooks.read(path, uses, self.sheet), None
            else:
                grid, sep = delimited.read(path, uses, self.sep, self.encoding)
        raw = grid.iloc[1:].set_axis(headers.normalize_names(grid.iloc[0], uses), axis=1)
        raw = cells.remove_footnotes(cells.remove_blank_rows(raw))
        conventions = cells.Conventions(sep, self.decimal, self.date_order)
        total_row = None
        if cells.has_total_row(raw):
            raw, total_row = raw.iloc[:-1], int(raw.index[-1])
        return Contents(cells.parse_columns(raw, uses, conventions), raw, total_row)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (ShapeformError, MemoryError):
            raise
        except Exception as error:  # each reader raises different errors for a corrupt file
            cause = getattr(error, "strerror", None) or " ".join(str(error).split())
            raise DataError(f"cannot read {self.name}: {cause}") from None
