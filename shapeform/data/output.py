"""Write files atomically, and escape spreadsheet formulas in CSV."""

import os
import re
import uuid
from pathlib import Path

import pandas as pd

from shapeform.errors import DataError


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write ``content`` to a temporary file and rename it to ``path``, so a failure changes
    nothing.
    """
    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe or a device
            Path(path).write_bytes(content)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                if target.exists():
                    temporary.chmod(target.stat().st_mode)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror}") from None


def as_csv(table: pd.DataFrame) -> str:
    """Return ``table`` as CSV, with an apostrophe before text that a spreadsheet would evaluate."""

    def escape(value: object) -> object:
        is_formula = isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value)
        is_number = is_formula and re.fullmatch(r"[-+][\d.,]+([eE][-+]?\d+)?", str(value))
        return f"'{value}" if is_formula and not is_number else value

    escaped = table.apply(lambda column: column.map(escape) if column.dtype.kind == "O" else column)
    return escaped.rename(columns=escape).to_csv(index=False, lineterminator="\n")


def write_csv(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write ``table`` to ``path`` atomically, as escaped CSV."""
    write_atomically(path, as_csv(table).encode())
