"""The lookups that turn a design's factors into level codes, built once for each design."""

import warnings
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.data.covariate_factors import get_levels_key
from shapeform.data.expressions import Evaluator
from shapeform.data.factors import LevelIndex
from shapeform.data.frames import Types, infer_type
from shapeform.data.linear import Levels, get_linear_factors
from shapeform.formula import ModelGraph, TermSpec
from shapeform.formula.nodes import Node

DefaultCodes = dict[str, int]  # the code for unseen levels, by `FactorEncoder.key`


@dataclass(frozen=True)
class FactorEncoder:
    """The factor ``node`` and the ``index`` of its levels. ``key`` identifies its role in a design.

    The codes of a factor that ``is_ranked`` are ranks. One that ``is_shrunk`` has an effect of zero
    at an unseen level.
    """

    key: str
    node: Node
    index: LevelIndex
    is_ranked: bool = False
    is_shrunk: bool = False

    def encode(self, evaluator: Evaluator, unseen: str) -> Array:
        """Return the code of each row of ``evaluator``; see `Evaluator.encode_factor`."""
        policy = "nan" if self.is_shrunk else unseen
        return evaluator.encode_factor(
            self.node, self.index, policy, self.is_ranked, imputes_mode=not self.is_shrunk
        )

    def replace_unseen(self, codes: Array, modal_code: int) -> Array:
        """Return ``codes`` with ``modal_code`` at unseen levels, and warn about it."""
        warnings.warn(
            f"{self.node.caption} has an unseen level, which is predicted as its most frequent "
            f"level, {self.index.levels[modal_code]!r}; pass unseen='raise' to reject such rows",
            stacklevel=2,
        )
        return np.where(codes < 0, modal_code, codes)


@dataclass(frozen=True)
class Encoders:
    """The ``linear`` factors by text, and the ``covariates`` and ``groups`` by term index.

    A numeric expression needs no encoder, and is given as its node.
    """

    linear: dict[str, Node | FactorEncoder]
    covariates: dict[int, list[Node | FactorEncoder]]
    groups: dict[int, FactorEncoder]

    @classmethod
    def from_graph(cls, graph: ModelGraph, levels: Levels, types: Types) -> "Encoders":
        """Build the encoders of ``graph`` from the training ``levels`` and column ``types``."""

        def build_encoder(key: str, node: Node, is_shrunk: bool = False) -> FactorEncoder:
            return FactorEncoder(key, node, LevelIndex(levels[key]), is_shrunk=is_shrunk)

        def resolve_covariate(node: Node, level_count: int) -> Node | FactorEncoder:
            if level_count:
                return build_encoder(get_levels_key(node), node, is_shrunk=True)
            if order := infer_type(node, types).order:
                return FactorEncoder(f"ranks of {node}", node, LevelIndex(order), is_ranked=True)
            return node

        linear = {
            text: build_encoder(text, node) if text in levels else node
            for text, node in get_linear_factors(graph).items()
        }
        covariates, groups = {}, {}
        for index, term in enumerate(graph.terms):
            if isinstance(term, TermSpec):
                counts = term.level_counts or (0,) * len(term.covariates)
                covariates[index] = list(map(resolve_covariate, term.covariates, counts))
                if term.by:
                    groups[index] = build_encoder(get_group_key(term.by), term.by)
        return cls(linear, covariates, groups)

    def list_factors(self) -> list[FactorEncoder]:
        """Return every encoder."""
        covariates = (source for sources in self.covariates.values() for source in sources)
        sources = (*self.linear.values(), *covariates, *self.groups.values())
        return [source for source in sources if isinstance(source, FactorEncoder)]


def get_group_key(node: Node) -> str:
    """Return the key in ``Design.levels`` of the grouping ``node``, which may also be numeric."""
    return f"by {node}"
