"""The program that a fit solves, and its solution.

    minimize    sum_i weights_i * loss(response_i, offset_i + sum_k (columns_k @ b_k)_i)
                + sum_k penalty_k @ b_k**2
    subject to  each block's constraints, and the shared constraints

Here ``k`` runs over the named blocks. Presolve transforms this value and the solvers read it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from shapeform.arrays import Array
from shapeform.losses import Loss
from shapeform.program.block import Block, BlockSolution, WorkingSet
from shapeform.program.linear_blocks import FixedEffects
from shapeform.program.pricing import PricingData

# Block names that presolve recognizes. An intercept is the first unpenalized column.
UNPENALIZED, EFFECTS, RANDOM = "free columns", "fixed effects", "random effects"


@dataclass(frozen=True)
class SharedConstraints:
    """Constraints across blocks: ``sum_k build_matrix(k, variables_k) @ b_k <= limits``.

    The mask ``is_equality`` marks equalities. ``b = 0`` need not be feasible.
    """

    build_matrix: Callable[[str, Array], Array]
    limits: Array
    is_equality: Array


@dataclass(frozen=True)
class Program:
    """A ``loss`` and named ``blocks``; ``response``, ``weights``, ``offset`` are ``(row_count,)``.

    A row of weight zero does not affect the fit but gets a fitted value, so a cross-validation fold
    is only a change of ``weights``.

    ``projected`` and ``absorbed`` start empty. Presolve moves unpenalized columns and the fixed and
    random effects there from ``blocks``, and the solver profiles them out.
    """

    loss: Loss
    response: Array
    weights: Array
    offset: Array
    blocks: Mapping[str, Block]
    intercept: bool = True
    shared: SharedConstraints | None = None
    projected: Array | None = None
    absorbed: FixedEffects | None = None

    @property
    def absorbed_penalty(self) -> Array:
        """The ridge penalty ``(level_count,)`` of the absorbed effects; zero for fixed ones."""
        if self.absorbed is None:
            return np.zeros(0)
        return self.absorbed.get_penalty(self.absorbed.get_initial_working_set().variables)

    def has_constrained_effects(self, name: str) -> bool:
        """Return whether a shared constraint involves effects block ``name`` or the intercept."""
        if self.shared is None:
            return False
        matrix = self.shared.build_matrix(
            name, self.blocks[name].get_initial_working_set().variables
        )
        ids = (
            self.blocks[UNPENALIZED].get_initial_working_set().variables
            if UNPENALIZED in self.blocks
            else np.zeros(0, int)
        )
        return bool(
            matrix.any() or (len(ids) and self.shared.build_matrix(UNPENALIZED, ids)[:, 0].any())
        )

    def get_blocks_except(self, name: str) -> dict[str, Block]:
        """Return all blocks except ``name``."""
        return {other: block for other, block in self.blocks.items() if other != name}


@dataclass(frozen=True)
class Solution:
    """The ``block_solutions`` by name, and ``fitted``, the linear predictor without its offset.

    ``projected`` and ``absorbed`` are the coefficients of the program's parts of those names.
    """

    block_solutions: Mapping[str, BlockSolution]
    fitted: Array
    shared_duals: Array
    projected: Array
    absorbed: Array
    scale: float
    pricing: PricingData

    def add_block(self, name: str, coefficients: Array) -> "Solution":
        """Return a copy with ``coefficients`` for an additional unconstrained block ``name``."""
        working_set = WorkingSet(np.arange(len(coefficients)))
        added = BlockSolution(working_set, coefficients, np.zeros(0), self.scale, self.pricing)
        return replace(self, block_solutions={**self.block_solutions, name: added})


Postsolve = Callable[[Solution], Solution]
