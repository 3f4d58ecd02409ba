import pytest

import shapeform as sf
from shapeform.formula.graph import KnotSpacing
from shapeform.terms import KINDS

FORMULAS = [
    "nettfa ~ tc(inc, age; e401k, s=2, convex) + lin(fsize) + maxmin(x, K=5, L=3)",
    "log(wage) ~ tc(education, experience, increasing=[education], V=cv) + C(region)",
    "log(price) ~ crime + I(crime ** 2) + rooms:log(nox) + C(min(radial, 8))",
    "lwage ~ tc(hours) + union | nr + year",
    "`net pay` ~ tc(`convex`, âge, convex, bins=[50, all], by=C) + x.1",
    "y ~ 0 + (a > 1 & !b) + C(g, ref='it is') + lin(a, b, decreasing=[b])",
    "y - z ~ I(-(a + b) ** -2 / (c * d)) + maxmin(a, b, L=[3, 2, 1], average=4)",
    "y ~ 1",
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_round_trip(formula):
    graph = sf.parse(formula)
    assert graph.text == formula
    assert sf.parse(str(graph)) == graph


@pytest.mark.parametrize(
    "terms",
    [
        "a*b*c",
        "(a+b+c)**2",
        "a/b",
        "(a+b)/c",
        "a/(b+c)",
        "a*b - a:b",
        "(a+b):(c+d)",
        "a + a",
        "a*(b+c)-1",
    ],
)
def test_operators_mean_what_they_mean_in_formulaic(terms):
    from formulaic import Formula

    graph = sf.parse(f"y ~ {terms}")
    actual = {frozenset(t.label.split(":")) for t in graph.terms} | {
        frozenset("1" * graph.intercept)
    }
    assert actual - {frozenset()} == {frozenset(map(str, t.factors)) for t in Formula(terms)}


def test_options_are_resolved():
    (term,) = sf.parse("y ~ tc(a, b; z, convex=[b], decreasing=a, bins=[5, all], V=[5, 1])").terms
    assert (term.curvature, term.direction, term.s, term.V) == ((-1, 1), (-1, 0), 2, (1, 5))
    assert term.spacing == (KnotSpacing("bins", 5), KnotSpacing("all"))
    assert sf.parse("y ~ tc(a)").terms[0].s == 1
    assert sf.parse("y ~ I(np.log(a)^2)") == sf.parse("y ~ I(log(a) ** 2)")


@pytest.mark.parametrize(
    ("terms", "message", "underlined"),
    [
        ("tc(x, s=2, convx)", "did you mean 'convex'", "convx"),
        ("tc(x, knot=3)", "did you mean 'knots'", "knot=3"),
        ("tc(x, convex, concave)", "both convex and concave", "concave"),
        ("tc(x, increasing, decreasing)", "both increasing and decreasing", "decreasing"),
        ("tc(a, b, concave=[a])", "write convex=", "concave=[a]"),
        ("tc(a, b, convex=[c])", "not a covariate", "c"),
        ("tc(a; z, increasing=[z])", "not a covariate", "z"),
        ("tc(x, s=0)", "whole number from 1", "0"),
        ("tc(x, s=2)", "more than the term's 1", "2"),
        ("tc(x, V=-1)", "positive number", "-1"),
        ("tc(x, V=1, V=2)", "given twice", "V=2"),
        ("tc(x, bins=3, knots=3)", "either bins or knots", "3"),
        ("tc(a, b, bins=[3])", "1 entries for 2", "[3]"),
        ("tc(x, x)", "named twice", "x"),
        ("tc(C(g))", "by=", "C(g)"),
        ("tc(x, 2)", "constant", "2"),
        ("tc(convex)", "at least one covariate", "tc(convex)"),
        ("mars(x, convex)", "no option 'convex'", "convex"),
        ("mars(x, V=none)", "interpolate", "none"),
        ("tc(x, smooth=2, V=1)", "either smooth= .* or V=", "2"),
        ("tc(x, smooth=auto, V=none)", "either smooth= .* or V=", "auto"),
        ("em(x, smooth=none, V=cv)", "either smooth= .* or V=", "none"),
        ("tc(x, smooth=0)", "positive number, auto or none", "0"),
        ("tc(x, smooth=yes)", "positive number, auto or none", "yes"),
        ("tc(x, smooth=1e9)", "must lie between", "1e9"),
        ("axial(a, b, V=3)", "no option 'V'", "V=3"),
        ("mars(x, smooth=auto)", "no option 'smooth'", "smooth=auto"),
        ("spline(x, smooth=none)", "always smooth", "none"),
        ("spline(x, V=none)", "always smooth", "none"),
        ("spline(x, V=cv)", "no option 'V'", "V=cv"),
        ("s(x)", r"write spline\(x\)", "s(x)"),
        ("s(log(x), k=5, by=g)", r"write spline\(log\(x\), by=g\)", "s(log(x), k=5, by=g)"),
        ("te(a, b)", r"write spline\(a, b\)", "te(a, b)"),
        ("x + (1 | g)", r"write re\(g\)", "(1 | g)"),
        ("(1 + x | g:h)", r"write re\(g:h; x\)", "(1 + x | g:h)"),
        ("em(x; z)", "take covariates after", "z"),
        ("joint(a, b, convex=[a])", "same curvature", "convex=[a]"),
        ("maxmin(x, K=0)", "whole number", "0"),
        ("maxmin(x, K=2, L=[1, 2, 3])", "3 group sizes, but K=2", "[1, 2, 3]"),
        ("maxmin(a, b, pieces=3)", "exactly one covariate", "3"),
        ("maxmin(x, K=2, L=2, select=split)", "every size is given", "split"),
        ("maxmin(x, truncate=3) + z", "only term", "maxmin(x, truncate=3)"),
        ("tc(x):z", "after a ;.*by=", "tc(x)"),
        ("z - tc(x)", "cannot be subtracted", "tc(x)"),
        ("x**2", r"I\(x \*\* 2\)", "x**2"),
        ("log(x)^2", r"I\(log\(x\) \*\* 2\)", "log(x)^2"),
        ("x*x", r"I\(x \* x\)", "x*x"),
        ("x/1000", r"I\(x / 1000\)", "x/1000"),
        ("a - b", "no term b", "b"),
        ("x + lin(x)", "in both", "lin(x)"),
        ("lg(x)", "did you mean 'log'", "lg(x)"),
        ("exp10(x)", "unknown function", "exp10(x)"),
        ("I(x - x.mean())", "unknown function", "x.mean()"),
        ("__import__('os')", "unknown function", "__import__('os')"),
        ("log(x, base=2)", "no option 'base'", "base=2"),
        ("log(bs(x))", "stand alone", "bs(x)"),
        ("0 + tc(x)", "need the intercept", "0 + tc(x)"),
        ("net pay", "backticks", "pay"),
        ("x > 3", "parentheses", ">"),
        ("tc(x", r"\) is missing", ""),
    ],
)
def test_errors_underline_their_span(terms, message, underlined):
    with pytest.raises(sf.FormulaError, match=message) as caught:
        sf.parse(f"y ~ {terms}")
    span = caught.value.span
    assert span.source[span.start : span.end] == underlined
    assert str(caught.value).splitlines()[-1].strip() == "^" * max(1, len(underlined))


@pytest.mark.parametrize(
    ("terms", "message"),
    [("tc(x, convx)", "'convex'"), ("incme", "'income'"), ("log(Income)", "'income'")],
)
def test_unknown_columns_get_a_suggestion(terms, message):
    with pytest.raises(sf.FormulaError, match=f"did you mean {message}\\?\n.*\n *\\^+$"):
        sf.fit(f"y ~ {terms}", {"y": [1], "x": [1], "income": [1]})


@pytest.mark.parametrize(
    "terms",
    [
        "x + " * 60_000 + "x",
        "(" * 60 + "x" + ")" * 60,
        "I(" + "-" * 5000 + "x)",
        "I(" + "x+" * 5000 + "x)",
        ":".join(f"x{j}" for j in range(3000)),
        "(" + "+".join(f"x{j}" for j in range(60)) + ")**30",
        "*".join(f"x{j}" for j in range(60)),
        "maxmin(x, K=400, L=400)",
    ],
    ids=lambda terms: terms[:12],
)
def test_limits(terms):
    with pytest.raises(sf.FormulaError, match="limit"):
        sf.parse(f"y ~ {terms}")


def test_a_condition_with_a_bar_is_still_a_term():
    assert sf.parse("y ~ (a | b) + (1 < s | b)").text == "y ~ (a | b) + (1 < s | b)"


def test_a_long_sum_is_accepted():
    assert len(sf.parse("y ~ " + " + ".join(f"x{j}" for j in range(1500))).terms) == 1500


def test_a_new_term_kind_applies_to_a_cached_formula(monkeypatch):
    assert sf.parse("y ~ tc(x)").terms[0].curvature == (-1,)
    monkeypatch.setitem(KINDS, "tc", KINDS["em"])
    assert sf.parse("y ~ tc(x)").terms[0].direction == (1,)
    monkeypatch.setitem(KINDS, "rising", KINDS["em"])
    assert sf.parse("y ~ rising(x)").terms[0].traits.is_piecewise_constant
    with pytest.raises(sf.FormulaError, match="did you mean 'rising'"):
        sf.parse("y ~ risng(x)")
