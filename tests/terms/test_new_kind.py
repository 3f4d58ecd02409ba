"""A term kind needs one module and one ``KINDS`` entry. Example: ``bowl``, a convex parabola."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.formula import Signature, Traits
from shapeform.program.block import Constraints, WorkingSet
from shapeform.terms import KINDS
from shapeform.terms.base import TermBlock
from shapeform.terms.function import Function, SavedFunction
from shapeform.terms.kind import TermKind
from shapeform.terms.saved import Floats


class SavedBowl(SavedFunction):
    kind: Literal["bowl"] = "bowl"
    slopes: Floats
    curvatures: Floats

    def restore(self):
        return BowlFunction(self.slopes, self.curvatures)


@dataclass(frozen=True)
class BowlFunction(Function):
    slopes: np.ndarray
    curvatures: np.ndarray

    form = SavedBowl

    def __call__(self, x):
        return x @ self.slopes + x**2 @ self.curvatures

    def to_table(self, covariates, aliased, constant):
        slopes = np.where([name in aliased for name in covariates.names], np.nan, self.slopes)
        return pd.DataFrame({"slope": slopes, "curvature": self.curvatures}, covariates.names)

    @classmethod
    def average(cls, functions, ensemble_weights):
        return cls(
            ensemble_weights @ [f.slopes for f in functions],
            ensemble_weights @ [f.curvatures for f in functions],
        )


class BowlBlock(TermBlock):
    description = "a parabola for each covariate"

    def __init__(self, term, x):
        self.x, self.size = x, x.shape[1]
        self.unpenalized_names = [node.label for node in term.x]

    @property
    def unpenalized_columns(self):
        return self.x

    def get_initial_working_set(self):
        return WorkingSet(np.arange(self.size))

    def build_columns(self, variables):
        return self.x[:, variables] ** 2

    def build_constraints(self, working_set):
        return Constraints.from_nonnegative(np.ones(len(working_set.variables), dtype=bool))

    def build_function(self, unpenalized_coef, solution):
        curvatures = np.zeros(self.size)
        curvatures[solution.working_set.variables] = solution.coefficients
        return BowlFunction(unpenalized_coef, curvatures)


def build_blocks(basis, x, weights, parts):
    return [BowlBlock(basis.term, x[rows]) for rows in parts]


BOWL = TermKind(
    Signature(("by",), Traits(curvature=1, note="A bowl opens upward.")),
    build_blocks,
    (BowlFunction,),
)


@pytest.fixture(autouse=True)
def registered_bowl(monkeypatch):
    monkeypatch.setitem(KINDS, "bowl", BOWL)


@pytest.mark.parametrize("loss", ["squared", "gamma"])
def test_new_kind_equals_the_feasible_polynomial_fit(frame, loss):
    convex = frame.assign(y=frame.y + (frame.a - 3) ** 2)
    for data, polynomial in [(convex, "a + I(a ** 2)"), (frame, "a")]:
        actual = sf.fit("y ~ bowl(a) + b | g", data, loss=loss)
        expected = sf.fit(f"y ~ {polynomial} + b + g", data, loss=loss)
        np.testing.assert_allclose(actual.predict(data), expected.predict(data), rtol=1e-6)


def test_new_kind_supports_summary_plot_and_save(frame, tmp_path):
    res = sf.fit("y ~ bowl(a, by=h) + b", frame.assign(y=frame.y + (frame.a - 3) ** 2))
    assert "a: convex" in str(res.summary())
    assert "A bowl opens upward." in str(res.summary())
    assert (res.terms[0].table.curvature > 0).tolist() == [True, True]
    assert res.plot().axes[0].get_xlabel() == "a"

    res.save(tmp_path / "bowl.json")
    loaded = sf.load(tmp_path / "bowl.json")
    assert loaded.predict(frame).equals(res.predict(frame))
    assert str(loaded.summary()) == str(res.summary())
