"""Several quantiles that were fitted together."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from shapeform.errors import format_list
from shapeform.export import files
from shapeform.results.analysis import make_snapshot
from shapeform.results.document import Document
from shapeform.results.exports import to_sql
from shapeform.results.layout.grid import Grid
from shapeform.results.notes import collect_notes, number_notes
from shapeform.results.results import Results
from shapeform.results.table import summary_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DIGITS = 12  # of a level, so that 3 * 0.1 finds 0.3
_NONCROSSING_NOTE = "The levels were fitted together, and do not cross within the training ranges."


class Quantiles(Mapping[float, Results]):
    """The `Results` of each level, in ascending order. They do not cross in the training ranges."""

    def __init__(self, results: Iterable[Results]) -> None:
        self._results = {round(_get_quantile(res), _DIGITS): res for res in results}

    def __getitem__(self, level: float) -> Results:
        if not isinstance(level, float) or round(level, _DIGITS) not in self._results:
            raise KeyError(f"there is no level {level!r}; the levels are {list(self)}")
        return self._results[round(level, _DIGITS)]

    def __iter__(self) -> Iterator[float]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        return f"<Quantiles {list(self)} of {self[min(self)].graph.text}>"

    @property
    def params(self) -> pd.DataFrame:
        """The linear coefficients, with a column for each level."""
        return pd.DataFrame({level: res.params for level, res in self.items()})

    @property
    def bse(self) -> pd.DataFrame:
        """The standard errors of ``params``."""
        return pd.DataFrame({level: res.bse for level, res in self.items()})

    def predict(
        self, new: Any = None, scale: str = "response", unseen: str = "raise"
    ) -> pd.DataFrame:
        """A column for each level. The arguments are those of `Results.predict`."""
        return pd.DataFrame({level: res.predict(new, scale, unseen) for level, res in self.items()})

    def summary(self) -> Document:
        """The levels side by side. Each level's own summary has more."""
        table = summary_table({res.loss: res for res in self.values()})
        (grid,) = table.grids
        rows = [*grid.rows, ["Pinball loss", *(f"{res.deviance:.6g}" for res in self.values())]]
        for i, condition in enumerate(self[min(self)].graph.constraints):
            binds = (
                "yes" if res.state.constraint_costs[i].binds else "no" for res in self.values()
            )
            rows.append([f"{condition.text} binds", *binds])
        grids = [Grid(grid.style, rows, grid.rules)]
        notes = table.notes + number_notes([_NONCROSSING_NOTE, *self._iter_notes()])
        return Document("Quantile Regression Results", grids, notes)

    def _iter_notes(self) -> Iterator[str]:
        """Yield the notes of every level, prefixed with the levels if not all have the note."""
        levels_by_note: dict[str, list[str]] = {}
        for level, res in self.items():
            for note in collect_notes(res.state):
                levels_by_note.setdefault(note, []).append(f"{level:g}")
        for note, levels in levels_by_note.items():
            yield note if len(levels) == len(self) else f"At {format_list(levels)}: {note}"

    def plot(self, ax: Any = None) -> "Figure":
        """A fan along each covariate of the shaped terms. ``ax`` has axes for each panel.

        A model with no shaped term shows each coefficient against the level.
        """
        from shapeform.results.plots import fan

        return fan.plot_quantiles({level: res.state for level, res in self.items()}, ax)

    def to_sql(
        self,
        table: str | Sequence[str],
        dialect: str | None = None,
        keep: Sequence[str] = (),
        scale: str = "response",
        unseen: str = "nan",
    ) -> str:
        """As `Results.to_sql`, with a column such as ``prediction_0.9`` for each level."""
        states = {f"prediction_{level}": res.state for level, res in self.items()}
        return to_sql(states, table, dialect, keep, scale, unseen)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every level to one JSON file for `shapeform.load`."""
        files.write_quantile_models([make_snapshot(res.state) for res in self.values()], path)


def _get_quantile(res: Results) -> float:
    level = res.state.metadata.loss.quantile_level
    if level is None:
        raise ValueError(f"{res.loss} is not a quantile")
    return level
