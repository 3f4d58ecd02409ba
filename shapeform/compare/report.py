"""Write a study as one HTML page, and its tables as CSV."""

import base64
import io
import os
import platform
from html import escape
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from shapeform.compare.config import ModelSpec
from shapeform.compare.metrics import is_higher_better
from shapeform.compare.rounding import format_table
from shapeform.compare.task import ComparisonTask, get_library_versions
from shapeform.data import output
from shapeform.errors import ConfigError

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 62em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15em .8em; border-bottom: 1px solid #ddd; text-align: right; vertical-align: top }
th:first-child, td:first-child, .words th, .words td { text-align: left }
.numbers td { white-space: nowrap } .words td { white-space: pre-wrap }
.numbers tr > :first-child { position: sticky; left: 0; background: #fff; white-space: normal }
.words td + td { overflow-wrap: anywhere; min-width: 5em }
.scroll { overflow-x: auto } img { max-width: 100% }
@media (max-width: 40em) { body { font-size: 14px } th, td { font-size: 13px; padding: .15em .35em } }
"""
_PIXELS_PER_INCH = 110
_PIXEL_RATIO = 2  # device pixels per CSS pixel, for high-density screens


def write_report(
    task: ComparisonTask,
    names: list[str],
    metrics: list[str],
    tables: dict[str, pd.DataFrame],
    images: dict[str, str],
    path: str | os.PathLike[str],
) -> None:
    """Write the report on the models ``names`` to ``path``, an HTML file or a directory.

    ``tables`` has the summary, differences and scores; ``images`` has an HTML element per plot.
    Those are of the first of ``metrics``, and both have ``differences_NAME`` for each of the others.
    """
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm"):
        if task.source in {(path / f"{name}.csv").resolve() for name in tables}:
            raise ConfigError(
                f"writing to {path} would overwrite the study's data; choose another directory"
            )
        for name, table in tables.items():
            output.write_csv(table, path / f"{name}.csv")
        path /= "report.html"
    output.write_atomically(path, _render_page(task, names, metrics, tables, images).encode())


def _render_page(
    task: ComparisonTask,
    names: list[str],
    metrics: list[str],
    tables: dict[str, pd.DataFrame],
    images: dict[str, str],
) -> str:
    config, scores = task.config, tables["scores"]
    dropped = "".join(
        f" It leaves out {count:,} row(s) with {reason}." for reason, count in task.dropped.items()
    )
    intro = (
        f"{len(names)} models on {len(task.splits):,} {config.resampling.scheme} splits of "
        f"{len(task.frame):,} rows, scored by {_describe_metric(metrics[0])}. "
        f"The study's seed is {config.seed}.{dropped}"
    )
    models = {name: config.models[name] for name in names}
    formulas = [(name, _describe_model(spec)) for name, spec in models.items()]
    # Errors name their rows, so listing them all would take a line for each split.
    errors = scores[scores["error"] != ""].groupby("model")["error"]
    failures = errors.agg(first_error="first", splits="size").reset_index()
    libraries = {"Python": platform.python_version(), **get_library_versions()}
    explicit = config.model_dump(exclude_unset=True)
    for spec in explicit["models"].values():
        del spec["formula"]
    if "metric" in explicit:
        explicit["metric"] = ", ".join(config.metric)
    settings = pd.DataFrame(_flatten_settings(explicit), columns=["key", "value"])
    differences = format_table(tables["differences"])
    heading_suffix = ""
    if differences["reference"].nunique() == 1:  # moved to the heading, to fit narrow screens
        heading_suffix = f" from {escape(differences.pop('reference').iloc[0])}"
    sections = [
        f"<h1>Model comparison</h1><p>{escape(intro)}</p>",
        "<h2>Mean scores</h2><p>Each model's mean score less that of the reference, the model with "
        "the best mean. The differences are paired by split, and their 95% intervals are corrected "
        "for overlapping training sets.</p>",
        images["differences"],
        _render_table(format_table(tables["summary"])),
        "<p><i>best</i> is the share of splits won and <i>seconds</i> the mean time "
        "to fit and predict. A failure counts as an infinitely bad score and ranks last.</p>",
        "<h2>Failures</h2>" + _render_table(failures, "words") if len(failures) else "",
        f"<h2>Paired differences{heading_suffix}</h2>" + _render_table(differences),
        *(
            f"<h2>Differences in {_describe_metric(metric)}</h2>"
            + images[f"differences_{metric}"]
            + _render_table(format_table(tables[f"differences_{metric}"]))
            for metric in metrics[1:]
        ),
        "<h2>Ranks</h2><p>A higher curve is better. Ranks show how often a model wins, and hide "
        "how badly it loses.</p>",
        images["ranks"],
        images.get("best", ""),
        "<h2>Models</h2>"
        + _render_table(pd.DataFrame(formulas, columns=["model", "formula"]), "words"),
        "<h2>Configuration</h2>" + _render_table(settings, "words"),
        f"<p>{escape(', '.join(f'{name} {version}' for name, version in libraries.items()))}</p>",
    ]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Model comparison</title><style>{_STYLE}</style>"
    )
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n'
        + "\n".join(sections)
        + "\n</body></html>\n"
    )


def _describe_metric(metric: str) -> str:
    return f"{metric} ({'higher' if is_higher_better(metric) else 'lower'} is better)"


def _describe_model(spec: ModelSpec) -> str:
    method = spec.baseline if spec.estimator is None else repr(spec.estimator)
    return f"{method}: {spec.formula}" if method else spec.formula


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """Return the nested ``settings`` under dotted keys, such as ``data.source``."""
    pairs = []
    for key, value in settings.items():
        name = f"{prefix}{key}"
        is_nested = isinstance(value, dict)
        pairs += _flatten_settings(value, f"{name}.") if is_nested else [(name, value)]
    return pairs


def _render_table(table: pd.DataFrame, style: str = "numbers") -> str:
    """Render ``table`` as HTML. pandas would write a newline in a cell as an escape sequence."""
    names = sorted(table.columns, key=lambda name: name != "model")  # the first column is sticky
    rows = ["".join(f"<th>{name.replace('_', ' ')}</th>" for name in names)]
    for row in table[names].itertuples(index=False):
        rows.append("".join(f"<td>{escape(str(cell))}</td>" for cell in row))
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div class="scroll"><table class="{style}">\n{body}\n</table></div>'


def render_image(figure: Figure, kind: str) -> str:
    """Return ``figure`` as an ``<img>`` element with ``kind`` in its alt text, and close it."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_PIXELS_PER_INCH * _PIXEL_RATIO)
    width = round(figure.get_figwidth() * _PIXELS_PER_INCH)
    plt.close(figure)
    source = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="plot of {kind}" width="{width}" src="data:image/png;base64,{source}">'
