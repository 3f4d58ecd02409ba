"""Parse formula text into a model graph. This package reads no data and evaluates no code."""

from shapeform.formula.builder import parse_filter, parse_formula, parse_offset
from shapeform.formula.graph import Linear, MaxMinSpec, ModelGraph, Random, Term, TermSpec, Traits
from shapeform.formula.signatures import CURVATURES, DIRECTIONS, Signature

__all__ = [
    "CURVATURES",
    "DIRECTIONS",
    "Linear",
    "MaxMinSpec",
    "ModelGraph",
    "Random",
    "Signature",
    "Term",
    "TermSpec",
    "Traits",
    "parse_filter",
    "parse_formula",
    "parse_offset",
]
