"""The results of a comparison."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from shapeform.compare.metrics import is_higher_better
from shapeform.compare.rounding import format_table
from shapeform.compare.task import ComparisonTask
from shapeform.errors import ConfigError, check_alpha, check_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Study:
    """Scores for every model on every split; lower is better, except for ``auc`` and ``concordance``.

    Attributes
    ----------
    scores : DataFrame
        A row for each model and split. A failed fit has a NaN ``score``, its reason in ``error``
        and the last ``rank``. With several metrics, each also has a column.
    metric : str
        The metric of ``score`` and ``rank``: the config's first, unless `select` chose another.
    data : DataFrame
        The rows that all models were given.
    splits : sequence
        For each split, the positions in ``data`` of its training rows and its test rows.
    """

    def __init__(
        self, task: ComparisonTask, scores: pd.DataFrame, metric: str | None = None
    ) -> None:
        self._task, self.config = task, task.config
        self.metric: str = metric or self.config.metric[0]
        self.data, self.splits = task.frame, task.splits
        self.models: list[str] = list(dict.fromkeys(scores["model"]))
        ranks = (
            scores.groupby("split")["score"]
            .rank(ascending=not is_higher_better(self.metric))
            .fillna(len(self.models))
        )
        self.scores = scores.assign(rank=ranks).reset_index(drop=True)

    @property
    def train_fractions(self) -> list[float]:
        """The training fractions; a learning curve has several."""
        return list(dict.fromkeys(self.scores["train"]))

    def summary(self) -> pd.DataFrame:
        """Return a row for each model (and training fraction), best mean score first.

        ``best`` is the fraction of splits that the model wins. A failed fit counts as an infinitely
        bad score, so that it does not bias ``mean`` and ``worst`` in the model's favor.
        Any other metric has a column of its mean, beside ``mean``.
        """
        return self._drop_constant_train(self._compute_ranking())

    def _compute_ranking(self) -> pd.DataFrame:
        scores = self.scores.assign(failed=self.scores["score"].isna())
        higher = is_higher_better(self.metric)
        best, worst, failure = ("max", "min", -np.inf) if higher else ("min", "max", np.inf)
        wins = scores["score"].eq(scores.groupby("split")["score"].transform(best))
        scores = scores.assign(
            score=scores["score"].fillna(failure),
            best=wins / wins.groupby(scores["split"]).transform("sum").clip(lower=1),
        )
        table = scores.groupby(["train", "model"], sort=False).agg(
            mean=("score", "mean"),
            median=("score", "median"),
            worst=("score", worst),
            mean_rank=("rank", "mean"),
            best=("best", "mean"),
            failed=("failed", "sum"),
            seconds=("seconds", "mean"),
        )
        for metric in reversed([name for name in self.config.metric if name != self.metric]):
            values = scores[metric].fillna(-np.inf if is_higher_better(metric) else np.inf)
            table.insert(1, metric, values.groupby([scores["train"], scores["model"]]).mean())
        return table.sort_values(["train", "mean", "mean_rank"], ascending=[True, not higher, True])

    def differences(self, reference: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return each model's mean paired difference from ``reference``, with a ``1 - alpha``
        interval.

        ``reference`` defaults to the model with the best mean score. Training sets overlap, so the
        variance is Nadeau and Bengio's: that of the differences times ``1/splits +
        n_test/n_train``.
        """
        check_alpha(alpha)
        if reference is not None:
            check_choice("model", reference, self.models)
        ranking, tables = self._compute_ranking(), {}
        for fraction, scores in self.scores.groupby("train"):
            order = ranking.xs(fraction).index
            wide = scores.pivot(index="split", columns="model", values="score")[order]
            baseline = reference or order[0]
            paired = wide.sub(wide[baseline], axis=0)
            variance_factor = 1 / len(wide) + scores["n_test"].mean() / scores["n_train"].mean()
            std_error = np.sqrt(paired.var(skipna=False) * variance_factor)
            half_width = stdtrit(len(wide) - 1, 1 - alpha / 2) * std_error
            mean = paired.mean(skipna=False)
            lower, upper = mean - half_width, mean + half_width
            columns = {"reference": baseline, "difference": mean, "lower": lower, "upper": upper}
            tables[fraction] = pd.DataFrame(columns).drop(baseline)
        return self._drop_constant_train(pd.concat(tables, names=["train", "model"]))

    def select(self, models: Sequence[str] | None = None, metric: str | None = None) -> "Study":
        """Return the study restricted to ``models``, ranked among themselves by ``metric``.

        By default all models are kept, and so is the metric.
        """
        models = self.models if models is None else models
        models = [models] if isinstance(models, str) else list(models)
        if not models:
            raise ConfigError("select at least one model")
        for name in models:
            check_choice("model", name, self.models)
        scores = self.scores[self.scores["model"].isin(models)]
        if metric not in (None, self.metric):
            check_choice("metric", metric, self.config.metric)
            scores = scores.assign(score=scores[metric])
        return Study(self._task, scores, metric or self.metric)

    def refit(self, model: str, split: int) -> Any:
        """Fit ``model`` to the training rows of the split with index ``split``."""
        check_choice("model", model, self.models)
        if split not in range(len(self.splits)):
            raise ConfigError(f"the study has splits 0 to {len(self.splits) - 1}, not {split!r}")
        return self._task.fit_model(model, self.data.iloc[self.splits[split][0]])

    def plot(self, kind: str | None = None, train: float | None = None) -> "Figure":
        """Draw the study.

        Parameters
        ----------
        kind : {"differences", "ranks", "best"}, optional
            The paired differences from the best mean with 95% intervals, the distribution of each
            model's rank (the default), or the fraction of splits won by training size (a learning
            curve's default).
        train : float, optional
            The training fraction of the differences or the ranks; the largest by default.
        """
        from shapeform.compare import plots

        kind = kind or ("best" if len(self.train_fractions) > 1 and train is None else "ranks")
        check_choice("kind", kind, ("differences", "ranks", "best"))
        if train is not None and (kind == "best" or train not in self.train_fractions):
            raise ConfigError(
                f"train picks the ranks or the differences at one of the shares {self.train_fractions}"
            )
        if kind == "best":
            return plots.plot_win_rates(self.scores, self.summary()["best"], self.models)
        scores = self.scores[self.scores["train"] == (train or max(self.train_fractions))]
        subset = Study(self._task, scores, self.metric)
        if kind == "differences":
            return plots.plot_differences(
                scores, subset.summary(), subset.differences(), self.metric
            )
        return plots.plot_ranks(scores, self.models, self.metric)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page to ``path``; a directory also gets the CSV tables."""
        from shapeform.compare import report

        kinds = ["differences", "ranks"] + ["best"] * (len(self.train_fractions) > 1)
        images = {kind: report.render_image(self.plot(kind), kind) for kind in kinds}
        tables = {
            "summary": self.summary().reset_index(),
            "differences": self.differences().reset_index(),
            "scores": self.scores,
        }
        metrics = list(dict.fromkeys([self.metric, *self.config.metric]))
        for metric in metrics[1:]:
            study, name = self.select(metric=metric), f"differences_{metric}"
            tables[name] = study.differences().reset_index()
            images[name] = report.render_image(
                study.plot("differences"), f"differences in {metric}"
            )
        report.write_report(self._task, self.models, metrics, tables, images, path)

    def _drop_constant_train(self, table: pd.DataFrame) -> pd.DataFrame:
        return table if len(self.train_fractions) > 1 else table.droplevel("train")

    def __repr__(self) -> str:
        return format_table(self.summary()).to_string()
