"""The linear predictor as a sum of centered components, each of a few expressions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shapeform.arrays import Array
from shapeform.data.design import Design, Inputs
from shapeform.data.linear import get_linear_factors
from shapeform.design.predictor import Predictor
from shapeform.diagnostics.extrapolation import TrainingSupport
from shapeform.diagnostics.functional_anova import ComponentMoments, decompose_term
from shapeform.formula import TermSpec
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Node

Component = tuple[Sequence[Node], Array]


@dataclass(frozen=True)
class Decomposition:
    """A ``predictor``, with the training means of its shaped terms' components (in
    ``component_sizes``), its linear columns and its random effects.
    """

    design: Design
    predictor: Predictor
    support: TrainingSupport
    component_sizes: dict[int, tuple[ComponentMoments, ...]]
    linear_means: Array
    random_means: Array

    def iter_components(self, inputs: Inputs) -> Iterator[Component]:
        """Yield the components of every term at ``inputs``; fixed effects are not included."""
        for index, term in enumerate(self.design.graph.terms):
            if isinstance(term, TermSpec):
                yield from self.split_term(inputs, index, term)
        yield from self.iter_random_components(inputs)
        yield from self.iter_linear_components(inputs)

    def split_term(self, inputs: Inputs, index: int, term: TermSpec) -> list[Component]:
        """Return the ANOVA components of the shaped ``term`` at ``index``."""
        x, codes = inputs.covariates[index], inputs.groups.get(index)
        means = {part.axes: part.mean for part in self.component_sizes[index]}
        group = [term.by] if term.by else []
        parts = decompose_term(self.support.term_supports[index], x, codes)
        components: list[Component] = [
            ([*(term.covariates[j] for j in axes), *group], values - means.get(axes, 0))
            for axes, values in parts.items()
        ]
        if group:  # the remainder is a constant for each level
            total = sum(values for _, values in components)
            components.append((group, self.predictor.terms[index](x, codes) - total))
        return components

    def iter_random_components(self, inputs: Inputs) -> Iterator[Component]:
        """Yield one component for each random effect."""
        effects = lookup_random_effects(self.design, self.predictor, inputs)
        for (index, values), mean in zip(effects.items(), self.random_means):
            yield self.design.graph.random[index].expressions, values - mean

    def iter_linear_components(self, inputs: Inputs) -> Iterator[Component]:
        """Yield one component for each linear column."""
        nodes = get_linear_factors(self.design.graph)
        for j, column in enumerate(self.design.columns):
            values = (inputs.linear[:, j] - self.linear_means[j]) * self.predictor.coefficients[j]
            yield [nodes[text] for text, _ in column.components], values


def lookup_random_effects(design: Design, predictor: Predictor, inputs: Inputs) -> dict[int, Array]:
    """Return each random effect ``(row_count,)`` at ``inputs``, by term index."""
    return dict(zip(design.graph.random, predictor.evaluate_random_terms(inputs)))


def get_label(node: Node) -> str:
    """Return the label of ``node``, or its column's if it has only one, as log(income) does."""
    columns = get_input_columns(node)
    return columns[0].name if len(columns) == 1 else node.label
