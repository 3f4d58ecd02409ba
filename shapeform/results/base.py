"""The base of the classes that implement `Results`, one for each group of its methods."""

from shapeform.formula import ModelGraph
from shapeform.results.analysis import FitState


class ResultsBase:
    """The ``state`` of a fit, with or without its training rows."""

    def __init__(self, state: FitState) -> None:
        self.state = state

    @property
    def graph(self) -> ModelGraph:
        return self.state.design.graph
