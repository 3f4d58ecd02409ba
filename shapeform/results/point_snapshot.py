"""The state of a pickled estimator: a fitted function without training rows or inference."""

from dataclasses import dataclass, fields, replace
from typing import NoReturn, cast

from shapeform.data.design import Design
from shapeform.design.predictor import Predictor
from shapeform.errors import DataError
from shapeform.export.snapshot import Snapshot
from shapeform.inference.fit_metadata import FitMetadata
from shapeform.results.analysis import FitState
from shapeform.solvers.kkt import Certificate


@dataclass(frozen=True)
class PointSnapshot:
    """The part of a `Snapshot` that point predictions read. The rest can cost more than the fit."""

    design: Design
    predictor: Predictor
    certificate: Certificate
    metadata: FitMetadata
    smearing: float

    def __getattr__(self, name: str) -> NoReturn:
        if name not in {field.name for field in fields(Snapshot)}:
            raise AttributeError(name)
        raise DataError(
            f"an unpickled estimator keeps only its fitted function, and not {name!r}. For "
            "summaries, intervals and plots, call results_.save(path) before pickling"
        )


def make_point_snapshot(state: FitState) -> Snapshot:
    """Return ``state`` without its rows and inference, whose attributes raise ``DataError``."""
    values = {field.name: getattr(state, field.name) for field in fields(PointSnapshot)}
    if loss_state := (loss := state.metadata.loss).get_state():  # it may also hold training rows
        values["metadata"] = replace(state.metadata, loss=type(loss)().with_state(loss_state))
    return cast(Snapshot, PointSnapshot(**values))
