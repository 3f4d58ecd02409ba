"""The command-line interface. Each command imports lazily, so that ``--help`` is fast."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import shapeform as sf
from shapeform.errors import translate_memory_error

_FIT_OPTIONS = ("weights", "offset", "loss", "missing", "cov_type", "cluster", "seed", "ar1")
# Suffixes by which other programs choose a reader. Any other suffix is valid for every output.
_FORMAT_SUFFIXES = {
    *(".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml", ".sql"),
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".dta", ".sav", ".sas7bdat", ".rds", ".rdata"),
    *(".parquet", ".pq", ".feather", ".arrow", ".orc", ".avro", ".h5", ".hdf5", ".npy", ".npz"),
    *(".pkl", ".pickle", ".db", ".sqlite", ".duckdb", ".gz", ".bz2", ".xz", ".zst", ".zip"),
    *(".html", ".htm", ".pdf", ".docx", ".png", ".jpg", ".jpeg", ".svg"),
}
_DATA_HELP = "a CSV, TSV, Parquet, Excel or Stata file, or dataset:NAME (earnings, housing, 401k)"
_EXAMPLES = {
    "fit": [
        'fit "nettfa ~ tc(inc, age; e401k, convex) + lin(fsize)" dataset:401k',
        'fit "log(wage) ~ tc(exper) + C(region)" wages.csv --where "age >= 25" --save model.json',
    ],
    "predict": ["predict model.json new.csv --keep id --interval --out predictions.csv"],
    "export": ["export model.json --table loans --dialect postgres --keep id"],
    "compare": ["compare examples/housing.toml --out results"],
    "explain": ['explain "log(price) ~ tc(crime, rooms, convex) + nox" dataset:housing'],
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv`` (default ``sys.argv[1:]``) and return the exit status."""
    args = _build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with translate_memory_error("this command"):
            args.run(args)
        sys.stdout.flush()
    except sf.ShapeformError as error:
        print(f"shapeform: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("shapeform: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the consumer, such as head, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _run_fit(args: argparse.Namespace) -> None:
    from shapeform.data import output

    _check_overwrite([args.data], [args.save, args.plot])
    _check_suffix("--save", args.save, "JSON", ".json", ".pkl", ".pickle")
    image_format = Path(args.plot or "").suffix.lower().lstrip(".") or "png"
    if image_format not in ("png", "pdf", "svg"):
        raise sf.ConfigError(f"--plot writes .png, .pdf or .svg, not .{image_format}")
    data = _read_training_data(args, args.weights, args.offset, args.cluster, args.ar1)
    results = sf.fit(args.formula, data, **{name: getattr(args, name) for name in _FIT_OPTIONS})
    if args.save:
        results.save(args.save)
    if args.plot:
        results.plot().savefig(buffer := io.BytesIO(), format=image_format, dpi=150)
        output.write_atomically(args.plot, buffer.getvalue())
    print(results.summary())
    if args.diagnose:
        for fit in results.values() if isinstance(results, sf.Quantiles) else [results]:
            print(f"\n{fit.diagnose()}")


def _run_predict(args: argparse.Namespace) -> None:
    import pandas as pd

    from shapeform.data import output
    from shapeform.data.files import ColumnUse, get_prediction_uses
    from shapeform.data.frames import get_series
    from shapeform.formula.nodes import Column
    from shapeform.results.prediction import get_weight_column

    _check_overwrite([args.data, args.model], [args.out])
    _check_suffix("--out", args.out, "CSV", ".csv")
    model = sf.load(args.model)
    snapshot = (model[min(model)] if isinstance(model, sf.Quantiles) else model).state
    column_uses = dict.fromkeys(args.keep, ColumnUse.TEXT) | get_prediction_uses(snapshot.design)
    if args.interval and (weight_column := get_weight_column(snapshot)):
        column_uses[weight_column] = ColumnUse.NUMBERS
    data, raw_data, total_row = _create_source(args).read(column_uses)
    _report_total_row(total_row)
    kept_columns = [get_series(raw_data, Column(name)) for name in args.keep]
    if isinstance(model, sf.Quantiles):
        tables = [_predict_rows(fit, data, args).add_suffix(f" at {q}") for q, fit in model.items()]
        table = pd.concat(tables, axis=1)
    else:
        table = _predict_rows(model, data, args)
    table = table.rename(columns={name: f"predicted {name}" for name in args.keep})
    table = pd.concat([*kept_columns, table], axis=1)
    if args.out:
        output.write_csv(table, args.out)
    else:
        _print_utf8(output.as_csv(table))


def _predict_rows(results: "sf.Results", data: Any, args: argparse.Namespace) -> Any:
    import pandas as pd

    from shapeform.losses.ordinal import Ordinal

    if args.interval:
        table = results.get_prediction(data, args.scale, args.unseen).summary_frame(args.alpha)
    else:
        table = results.predict(data, args.scale, args.unseen).to_frame()
    if isinstance(loss := results.state.metadata.loss, Ordinal) and args.scale != "link":
        probabilities = results.predict_proba(data, args.unseen)
        table = pd.concat([table, probabilities.set_axis(loss.probability_names, axis=1)], axis=1)
    if args.parts:
        components = results.predict_terms(data, args.unseen, by="covariate")
        table = pd.concat([table, components.add_prefix("part ")], axis=1)
    if args.reasons is not None:
        reasons = results.get_reason_codes(data, args.reasons, args.reason_sign, args.unseen)
        table = pd.concat([table, reasons], axis=1)
    return table


def _run_export(args: argparse.Namespace) -> None:
    from shapeform.data import output

    _check_overwrite([args.model], [args.out])
    _check_suffix("--out", args.out, "SQL", ".sql")
    sql = sf.load(args.model).to_sql(args.table, args.dialect, args.keep, args.scale, args.unseen)
    if args.out:
        output.write_atomically(args.out, f"{sql}\n".encode())
    else:
        _print_utf8(f"{sql}\n")


def _print_utf8(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # the encoding of --out, in any locale
    print(text, end="")


def _run_compare(args: argparse.Namespace) -> None:
    from platformdirs import user_cache_dir

    _check_suffix("--out", args.out, "a directory", "", ".html", ".htm")
    is_directory = args.out and Path(args.out).suffix.lower() not in (".html", ".htm")
    checkpoints = args.out if is_directory else user_cache_dir("shapeform")
    study = sf.compare(
        args.study, jobs=args.jobs, scheduler=args.scheduler, checkpoints=checkpoints
    )
    _report_total_row(study._task.total_row)
    print(study)
    failures = study.scores[study.scores["error"] != ""]
    for model, errors in failures.groupby("model")["error"]:
        print(f"{model} failed on {len(errors):,} split(s), first with: {errors.iloc[0]}")
    if args.out:
        study.report(args.out)


def _run_explain(args: argparse.Namespace) -> None:
    if args.data:
        data = _read_training_data(args)
        print(sf.Model(args.formula, data, loss=args.loss, missing=args.missing).explain())
    else:
        print(sf.parse(args.formula))


def _create_source(args: argparse.Namespace) -> Any:
    from shapeform.data.files import OPTIONS, Source

    return Source(args.data, **{name: getattr(args, name) for name in OPTIONS})


def _read_training_data(
    args: argparse.Namespace,
    weights: str | None = None,
    offset: str | None = None,
    cluster: list[str] | None = None,
    ar1: str | None = None,
) -> Any:
    from shapeform.data.files import ColumnUse, DataRequirements

    extra_columns = [
        (weights, ColumnUse.NUMBERS),
        (ar1, ColumnUse.NUMBERS),
        *((name, ColumnUse.GROUPS) for name in cluster or ()),
    ]
    requirements = DataRequirements.from_graphs(
        [sf.parse(args.formula)], args.where, extra_columns, offset
    )
    contents = _create_source(args).read_training(requirements)
    _report_total_row(contents.total_row)
    return contents.data


def _report_total_row(row: int | None) -> None:
    if row is not None:
        print(f"shapeform: note: row {row} is a total, so it was left out", file=sys.stderr)


def _check_overwrite(inputs: list[str], outputs: list[str | None]) -> None:
    used_paths = {Path(name).resolve() for name in inputs}
    for name in filter(None, outputs):
        if Path(name).resolve() in used_paths:
            raise sf.ConfigError(f"writing {name} would overwrite another file of this command")
        used_paths.add(Path(name).resolve())


def _check_suffix(option: str, path: str | None, format_name: str, *allowed_suffixes: str) -> None:
    """Raise if the suffix of ``path`` denotes a format other than ``format_name``."""
    suffix = Path(path or "").suffix.lower()
    if path and suffix in _FORMAT_SUFFIXES and suffix not in allowed_suffixes:
        raise sf.ConfigError(
            f"{option} writes {format_name}, not {suffix}; use a name such as "
            f"{Path(path).name.partition('.')[0]}{allowed_suffixes[0]}"
        )


def _build_parser() -> argparse.ArgumentParser:
    def build_epilog(*names: str) -> dict[str, Any]:
        lines = "".join(f"\n  shapeform {line}" for name in names for line in _EXAMPLES[name])
        formatter_class = argparse.RawDescriptionHelpFormatter
        return {"epilog": f"examples:{lines}", "formatter_class": formatter_class}

    parser = argparse.ArgumentParser(
        "shapeform", description="Regression with known shapes.", **build_epilog(*_EXAMPLES)
    )
    parser.add_argument("--version", action="version", version=f"shapeform {sf.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(run: Any, summary: str) -> Any:
        name = run.__name__.removeprefix("_run_")
        command = commands.add_parser(name, help=summary, description=summary, **build_epilog(name))
        command.set_defaults(run=run)
        return command

    fit = add_command(_run_fit, "fit a formula and print its summary")
    predict = add_command(_run_predict, "predict from a saved model, as CSV")
    export = add_command(_run_export, "print a saved model as an SQL query")
    compare = add_command(_run_compare, "compare models on held-out rows")
    explain = add_command(_run_explain, "show how a formula is read, and its size on some data")
    for command in (predict, export):
        command.add_argument("model", metavar="MODEL", help="a file from fit --save")
        command.add_argument(
            "--keep",
            metavar="COLUMN",
            action="append",
            default=[],
            help="copy a column; repeatable",
        )
        command.add_argument(
            "--scale", default="response", help="response (default), original (undo a log) or link"
        )
    for command in (fit, explain):
        command.add_argument("formula", metavar="FORMULA", help='such as "y ~ tc(a, b) + z"')
        command.add_argument(
            "--where", metavar="FILTER", help='keep only these rows, such as "age >= 25"'
        )
        command.add_argument(
            "--missing",
            default="drop",
            help="drop (default), raise, or indicator to keep such rows",
        )
    for command in (fit, predict, explain):
        nargs = "?" if command is explain else None
        command.add_argument("data", metavar="DATA", nargs=nargs, help=_DATA_HELP)
        group = command.add_argument_group("if a file is ambiguous")
        group.add_argument("--sep", metavar="CHARACTER", help="what separates the columns")
        group.add_argument("--decimal", metavar="MARK", help="a point or a comma")
        group.add_argument("--date-order", metavar="ORDER", help="dmy, mdy or ymd, for 05/06/2024")
        group.add_argument(
            "--encoding", metavar="NAME", help="if not UTF-8, UTF-16 or Windows-1252"
        )
        group.add_argument("--sheet", metavar="NAME", help="the sheet of a workbook")

    fit.add_argument("--weights", metavar="COLUMN", help="precisions, as in weighted least squares")
    fit.add_argument(
        "--offset", metavar="EXPRESSION", help='added with coefficient one, such as "log(years)"'
    )
    for command in (fit, explain):
        command.add_argument(
            "--loss",
            default="squared",
            help="squared (default), binomial, probit, cloglog, beta, poisson, negbin, gamma, "
            "huber, ordinal, cox, 'tweedie(1.5)' or 'quantile(0.9)'"
            + "; for several levels, 'quantile(0.1, 0.5, 0.9)'"
            * (command is fit),
        )
    fit.add_argument("--cov-type", metavar="TYPE", help="classical, HC1 or HC3")
    fit.add_argument(
        "--cluster",
        action="append",
        metavar="COLUMN",
        help="groups of dependent rows; give it twice for two-way clusters",
    )
    fit.add_argument("--ar1", metavar="COLUMN", help="times in which the noise is autoregressive")
    fit.add_argument("--seed", type=int, default=0, help="fixes every random draw (default 0)")
    fit.add_argument("--diagnose", action="store_true", help="also check the fit for problems")
    fit.add_argument("--save", metavar="MODEL", help="write the model as JSON")
    fit.add_argument("--plot", metavar="PNG", help="draw the shaped terms (.png, .pdf or .svg)")

    predict.add_argument("--out", metavar="CSV", help="write here instead of printing")
    predict.add_argument(
        "--interval", action="store_true", help="add intervals and the extrapolated flag"
    )
    predict.add_argument(
        "--parts", action="store_true", help="add each main effect and pair, on the link scale"
    )
    predict.add_argument(
        "--reasons", metavar="N", type=int, help="add the top N reason codes of each row"
    )
    predict.add_argument(
        "--reason-sign",
        metavar="SIGN",
        default="positive",
        help="rank the columns that raise the prediction (positive, default), negative, or both",
    )
    predict.add_argument(
        "--alpha", type=float, default=0.05, help="0.05 (default) for 95%% intervals"
    )
    predict.add_argument(
        "--unseen",
        default="raise",
        help="for a new level: raise (default), nan, or average (fixed effects)",
    )

    export.add_argument("--table", metavar="NAME", required=True, help="the table to read")
    export.add_argument("--out", metavar="SQL", help="write here instead of printing")
    export.add_argument("--dialect", metavar="NAME", help="such as sqlite, duckdb or postgres")
    export.add_argument(
        "--unseen", default="nan", help="for a new level: nan (default, NULL), or average"
    )

    compare.add_argument("study", metavar="STUDY", help="a TOML file")
    compare.add_argument("--out", metavar="DIR", help="write CSV tables and report.html here")
    compare.add_argument(
        "--jobs", metavar="N", type=int, help="worker processes (default: all cores)"
    )
    compare.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    return parser
