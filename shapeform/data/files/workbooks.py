"""Read workbooks as grids of cells."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from shapeform.data.files import headers
from shapeform.errors import DataError, check_choice, format_list, import_optional


def read(path: Path, expected: Collection[str], sheet: str | None) -> pd.DataFrame:
    """Return the cells from the header down, of ``sheet`` or the best match for ``expected``."""
    import_optional("python_calamine", "excel")
    with path.open("rb") as file:
        sheets = pd.read_excel(
            file, None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    if sheet is not None:
        check_choice("sheet", sheet, sheets)
        sheets = {sheet: sheets[sheet]}
    grids = {name: _from_header(grid, expected) for name, grid in sheets.items() if len(grid)}
    if not grids:
        raise DataError(f"{path.name} is empty")
    counts = {name: headers.count_matches(grid.iloc[0], expected) for name, grid in grids.items()}
    complete = [name for name, count in counts.items() if count == len(expected)]
    if len(complete) > 1:
        raise DataError(
            f"the sheets {format_list(map(repr, complete))} of {path.name} all have these "
            "columns; pick one with --sheet"
        )
    return grids[max(counts, key=counts.__getitem__)]


def _from_header(grid: pd.DataFrame, expected: Collection[str]) -> pd.DataFrame:
    start = headers.find_header(grid.iloc[: headers.MAX_HEADER_ROWS].to_numpy(), expected)
    return grid.set_axis(grid.index + 1).iloc[start:]
