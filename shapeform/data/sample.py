"""The training sample: complete, weighted rows in an order independent of the input order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data import imputation, indicators, linear, missing_values, spells
from shapeform.data.design import Design, Inputs
from shapeform.data.effects import find_droppable_rows
from shapeform.data.expressions import Evaluator
from shapeform.data.frames import Table, Values, as_frame, read_aligned, select_columns
from shapeform.data.text_dates import convert_text_dates
from shapeform.data.time_index import TimeIndex
from shapeform.data.wildcard import expand_wildcard, iter_source_columns
from shapeform.errors import ConfigError, DataError, check_choice, format_list
from shapeform.formula import ModelGraph, parse_filter, parse_offset
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Column, Node

MAX_MAGNITUDE = 1e100  # keeps squares and their sums within float64
SINGLETONS = "singletons of the fixed effects"
SEPARATED = "in levels of the fixed effects that separate (all zeros, or all ones)"


@dataclass(frozen=True)
class Sample:
    """Training rows in canonical order, so that ties and random draws ignore the input order.

    Rows that agree in every predictor are adjacent and have the same ``pattern_index``.
    ``position`` is each row's index in the user's frame, and ``dropped`` counts the excluded rows
    by reason. With a ``time_index`` no rows can be merged, so each is its own pattern.
    """

    table: Table
    inputs: Inputs
    response: Array
    weights: Array
    weighted: bool
    pattern_index: Array
    position: Array
    dropped: dict[str, int]
    clusters: Array | None = None
    cluster_name: str | None = None
    instruments: Array | None = None
    second_clusters: Array | None = None  # for two-way clustering; has at least as many clusters
    weight_column: str | None = None
    time_index: TimeIndex | None = None

    def __len__(self) -> int:
        return len(self.response)

    @property
    def cluster_index(self) -> Array:
        """Each row's independent sampling unit: its cluster, or else the row itself."""
        return np.arange(len(self)) if self.clusters is None else self.clusters

    def assign_folds(self, count: int, rng: np.random.Generator) -> Array:
        """Assign each row to one of ``count`` random folds, keeping clusters together."""
        return (rng.permutation(self.cluster_index.max() + 1) % count)[self.cluster_index]

    def take(self, rows: Array) -> "Sample":
        """Return the subset in the mask ``rows``, with patterns and clusters renumbered."""

        def renumber(codes: Array) -> Array:
            return np.unique(codes[rows], return_inverse=True)[1]

        return replace(
            self,
            table=self.table.take(rows),
            inputs=self.inputs.take(rows),
            response=self.response[rows],
            weights=self.weights[rows],
            pattern_index=renumber(self.pattern_index),
            position=self.position[rows],
            instruments=None if self.instruments is None else self.instruments[rows],
            clusters=None if self.clusters is None else renumber(self.clusters),
            second_clusters=None
            if self.second_clusters is None
            else renumber(self.second_clusters),
        )

    def get_groups(self, by: Any) -> pd.Series:
        """Return ``by``, a formula column or a value per input row, for this sample."""
        order, total = np.argsort(self.position), len(self) + sum(self.dropped.values())
        if isinstance(by, str) and by in self.table.columns:
            column = self.table.columns[by][order]
            return pd.Series(self.table.get_type(Column(by)).decode_values(column), name=by)
        if np.ndim(by) != 1 or len(by) != total:
            raise ConfigError(
                f"by must name a column of the formula, or hold a value for each of the data's {total:,} "
                "rows, as in by=data['region']"
            )
        values = pd.Series(by).iloc[self.position[order]]
        if isinstance(by, pd.Series) and not values.index.equals(self.table.index[order]):
            raise DataError("the index of by does not match the data's")
        return values.rename(values.name or "group")

    def to_series(self, values: Array, name: str | None = None) -> pd.Series:
        """Return ``values`` ``(row_count,)`` as a series in input order, on the user's index."""
        order = np.argsort(self.position)
        return pd.Series(values[order], self.table.index[order], name=name)


def prepare_sample(
    graph: ModelGraph,
    data: Any,
    weights: Any = None,
    offset: str | None = None,
    missing: str = "drop",
    cluster: Any = None,
    get_boundary_sign: Callable[[Array], Array] = np.zeros_like,
    is_stratified: bool = False,
    ar1: str | None = None,
    evaluate_response: Callable[[Node, Evaluator], Array] = spells.evaluate_response,
) -> tuple[Design, Sample]:
    """Return the design and the training sample of ``graph`` on ``data``, under ``fit``'s options.

    ``get_boundary_sign`` maps each response to the sign of the infinity at which the loss fits it
    exactly, or to zero. If ``is_stratified``, the fixed effects are crossed into one factor.
    ``evaluate_response`` converts the response to numbers.
    """
    check_choice("missing", missing, ("drop", "raise", "indicator"))
    frame = as_frame(data)
    offsets = parse_offsets(offset, frame)
    reserved = chain(get_input_columns(*offsets), iter_source_columns(frame, weights, cluster, ar1))
    graph, converted = expand_wildcard(graph, frame, reserved, missing)
    if is_stratified and graph.effects:
        graph = replace(graph, effects=(tuple(dict.fromkeys(chain(*graph.effects))),))
    if graph.instruments and missing == "indicator":
        raise ConfigError("missing='indicator' cannot be used with instruments")
    rhs = [*graph.expressions, *graph.instrument_expressions]
    predictors = [column.name for column in get_input_columns(*rhs, *offsets)]
    required = [*rhs, graph.response, *offsets]
    table = _select_with_cache(frame, get_input_columns(*required), converted)
    table = convert_text_dates(graph, table)
    labels = _read_cluster_labels(frame, cluster)
    times = select_columns(frame, [] if ar1 is None else [Column(ar1)])
    fillable = get_imputable_columns(graph, offsets) if missing == "indicator" else []
    masks = missing_values.find_missing(table, required)
    masks = {name: mask for name, mask in masks.items() if name not in fillable}
    masks |= {name: pd.isna(values) for name, values in (labels | times.columns).items()}
    kept, dropped, row_weights = select_complete_rows(frame, masks, weights, missing)
    if graph.effects:
        candidates = _make_evaluator(table.take(kept) if dropped else table, fillable)
        signs = get_boundary_sign(evaluate_response(graph.response, candidates))
        singleton, separated = find_droppable_rows(graph.effects, candidates, signs)
        counts = {SINGLETONS: int(singleton.sum()), SEPARATED: int(separated.sum())}
        kept = kept[~singleton & ~separated]
        dropped = dropped | {reason: count for reason, count in counts.items() if count}
        if not len(kept):
            raise DataError(
                "no rows are left to fit: each is alone in a level of the fixed effects"
                + ", or in one that separates" * bool(separated.any())
            )

    columns = (table.columns[name][kept] for name in predictors)
    pattern_index = _refine_ranks(np.zeros(len(kept), dtype=int), columns)
    keys = [table.columns[column.name] for column in get_input_columns(graph.response)]
    keys += [row_weights] * (weights is not None) + [*labels.values(), *times.columns.values()]
    ranks = _refine_ranks(pattern_index, (key[kept] for key in keys))
    order = np.empty_like(ranks)
    if ranks.max() + 1 == len(ranks):
        order[ranks] = np.arange(len(ranks))
    else:
        order = np.argsort(ranks)
    position = kept[order]

    evaluator = _make_evaluator(table.take(position), fillable)
    if fillable:
        graph = indicators.with_indicators(graph, evaluator)
    response = evaluate_response(graph.response, evaluator)
    design = Design.from_training(graph, evaluator, next(iter(offsets), None))
    linear.check_memory(len(design.columns), len(position), int(pattern_index.max()) + 1)
    sample = Sample(
        evaluator.table,
        design.evaluate(evaluator),
        response,
        row_weights[position],
        weights is not None,
        pattern_index[order] if ar1 is None else np.arange(len(position)),
        position,
        dropped,
        weight_column=weights if isinstance(weights, str) else None,
    )
    if labels:
        sample = _with_clusters(sample, cluster, [values[position] for values in labels.values()])
    if ar1 is not None:
        time_index = TimeIndex.from_table(times.take(position), ar1, sample.clusters)
        sample = replace(sample, time_index=time_index)
    if graph.instruments:
        sample = replace(sample, instruments=_build_instruments(graph, sample.table))
    _check_magnitudes(design, sample)
    return design, sample


def _select_with_cache(frame: pd.DataFrame, requested: list[Column], cache: Table) -> Table:
    """Return the ``requested`` columns of ``frame``, converting only those not in ``cache``."""
    names = [column.name for column in requested]
    rest = select_columns(frame, (c for c in requested if c.name not in cache.columns))
    columns, types = cache.columns | rest.columns, cache.types | rest.types
    return Table({n: columns[n] for n in names}, frame.index, {n: types[n] for n in names})


def _build_instruments(graph: ModelGraph, table: Table) -> Array:
    """Return the instrument columns. Their learned state is kept out of the model's design."""
    instrument_graph = ModelGraph(graph.response, graph.instruments, graph.intercept)
    evaluator = Evaluator(table, {})
    return Design.from_training(instrument_graph, evaluator, None).evaluate(evaluator).linear


def _read_cluster_labels(frame: pd.DataFrame, cluster: Any) -> dict[str, Values]:
    """Return the labels of each clustering. A list as long as ``frame`` holds labels, not names."""
    if cluster is None:
        return {}
    if isinstance(cluster, str) and cluster not in frame:
        names = [name.strip() for name in cluster.replace("+", ",").split(",")]
        if len(names) == 2 and all(name in frame for name in names):
            raise DataError(f"to cluster two ways, write cluster={names}")
    short = isinstance(cluster, list | tuple) and len(cluster) != len(frame)
    if not (short and all(isinstance(name, str) for name in cluster)):
        return {"the cluster": read_aligned(frame, cluster, "cluster")}
    if len(cluster) not in (1, 2):
        raise DataError(
            f"cluster must name one or two columns, or hold one value for each of the {len(frame):,} rows"
        )
    return {f"the cluster {name}": read_aligned(frame, name, "cluster") for name in cluster}


def _with_clusters(sample: Sample, cluster: Any, labels: list[Values]) -> Sample:
    dimensions = [_refine_ranks(np.zeros(len(sample), dtype=int), [values]) for values in labels]
    coarser, *others = sorted(dimensions, key=np.max)
    if not coarser.any():
        raise DataError("all rows are in one cluster; clustered errors need several")
    if isinstance(cluster, list | tuple) and len(cluster) <= 2 < len(sample):
        name = " and ".join(dict.fromkeys(cluster))
    elif isinstance(cluster, str):
        name = cluster
    else:
        name = str(getattr(cluster, "name", None) or "cluster")
    return replace(
        sample, clusters=coarser, cluster_name=name, second_clusters=next(iter(others), None)
    )


def get_imputable_columns(graph: ModelGraph, offsets: list[Node]) -> list[str]:
    """Return the predictors of ``graph`` that are in neither the response nor ``offsets``."""
    exact = get_input_columns(graph.response, *offsets)
    return [column.name for column in graph.predictors if column not in exact]


def _make_evaluator(table: Table, fillable: list[str]) -> Evaluator:
    return Evaluator(table, {}, imputation.learn_fills(table, fillable))


def parse_offsets(offset: str | None, frame: pd.DataFrame) -> list[Node]:
    """Parse ``offset`` against the columns of ``frame`` into a list of at most one expression."""
    if offset is None or (isinstance(offset, str) and not offset):
        return []
    return [parse_offset(offset, frame.columns)]


def read_weights(frame: pd.DataFrame, source: Any, table: Table) -> Array:
    """Return the validated weights that ``source`` names or holds. A missing weight is NaN."""
    values = read_aligned(frame, source, "weights")
    if isinstance(values, pd.Categorical):
        raise DataError("weights must be numbers, but hold text or categories")
    for invalid, cause in ((values < 0, "negative"), (np.isinf(values), "infinite")):
        if invalid.any():
            raise DataError(f"weights are {cause} in {table.describe_rows(invalid)}")
    return values.astype(float)


def filter_rows(frame: pd.DataFrame, where: str | None) -> pd.DataFrame:
    """Return the rows of ``frame`` at which ``where`` is true, and not false or missing."""
    if where is None:
        return frame
    node = parse_filter(where)
    passed = Evaluator(select_columns(frame, get_input_columns(node)), {}).evaluate_numeric(node)
    if passed.ndim > 1 or not np.isin(passed[~np.isnan(passed)], (0, 1)).all():
        raise DataError(f"the filter {where!r} is not a condition; compare with ==, < or >")
    if not (passed == 1).any():
        raise DataError(f"no rows are left to fit: none passes the filter {where!r}")
    return frame[passed == 1]


def select_complete_rows(
    frame: pd.DataFrame, masks: missing_values.MissingMasks, source: Any, missing: str
) -> tuple[Array, dict[str, int], Array]:
    """Return the indices of the usable rows of ``frame``, the dropped counts by reason, and all
    rows' weights. ``masks`` mark missing values, and ``source`` names or holds the weights.
    """
    table = select_columns(frame, [])
    weights = np.ones(len(frame)) if source is None else read_weights(frame, source, table)
    used = weights != 0
    masks = {n: m & used for n, m in (masks | {"the weights": np.isnan(weights)}).items()}
    masks = {name: mask for name, mask in masks.items() if mask.any()}
    if masks and missing == "raise":
        name, mask = next(iter(masks.items()))
        raise DataError(f"{name} is missing in {table.describe_rows(mask)}, and missing='raise'")
    incomplete = missing_values.combine_masks(table, masks)
    counts = {"zero weight": ~used, f"missing {format_list(masks)}": incomplete}
    dropped = {reason: int(mask.sum()) for reason, mask in counts.items() if mask.any()}
    kept = np.flatnonzero(used & ~incomplete)
    if not len(kept):
        reasons = format_list(f"{count:,} with {reason}" for reason, count in dropped.items())
        raise DataError(f"no rows are left to fit: {reasons or 'the data are empty'}")
    return kept, dropped, weights


def _refine_ranks(rank: Array, keys: Iterable[Values]) -> Array:
    """Refine the dense ranking ``rank`` lexicographically by ``keys``, until no ties remain."""
    for key in keys:
        count = int(rank.max()) + 1
        if count == len(rank):
            break
        if isinstance(key, pd.Categorical):
            key = key.codes
        if len(np.unique(key[:: len(key) // 500 + 1])) < 100:  # few values: hashing is faster
            inner, uniques = pd.factorize(key, sort=True, use_na_sentinel=False)
        else:
            uniques, inner = np.unique(key, return_inverse=True)
        combined = rank * len(uniques) + inner
        if count == 1:
            rank = inner
        elif count * len(uniques) <= 4 * len(rank):  # counting is quicker than sorting
            rank = (np.cumsum(np.bincount(combined) > 0) - 1)[combined]
        else:
            rank = np.unique(combined, return_inverse=True)[1]
    return rank


def _check_magnitudes(design: Design, sample: Sample) -> None:
    """Raise for values whose squares would overflow or underflow."""
    graph = design.graph
    named = [(graph.response.label, sample.response)]
    named += [(design.offset.label, sample.inputs.offset)] if design.offset else []
    named += zip((column.name for column in design.columns), sample.inputs.linear.T)
    for term, values in zip(graph.shaped, sample.inputs.covariates.values()):
        named += zip((node.label for node in term.covariates), values.T)
    for label, values in named:
        size = max(values.max(), -values.min())
        if size and not 1 / MAX_MAGNITUDE < size < MAX_MAGNITUDE:
            raise DataError(
                f"the largest value of {label} is {size:.3g}, outside the limits of 1e-100 and "
                "1e100; rescale it"
            )
