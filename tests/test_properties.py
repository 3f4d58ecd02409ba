"""Seeded property tests. ``EXAMPLES=20000 pytest tests/test_properties.py`` makes them a fuzz.

Valid input must be accepted. Arbitrary input may be rejected with the package's own error, but
``reject`` keeps such an example from counting, and fails a test that has no others.
"""

import copy
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, reject, settings
from hypothesis import strategies as st

import shapeform as sf
from shapeform.export.files import compute_checksum
from shapeform.export.format1 import migrate_model

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
TOKENS = "y a b g `a` `convex` tc( lin( maxmin( em( axial( log( I( C( bs( cut("
TOKENS += " ( ) ) ) [ ] , , ; ~ + + - * / : ** ^"
TOKENS += (
    " | & ! == < = s= V= K= L= by= bins= convex increasing all cv 0 1 2 1.5 1e999 'x' np. # \n"
)
token_sequences = st.lists(st.sampled_from(TOKENS.split(" ")), max_size=14).map(" ".join)
expressions = st.recursive(
    st.sampled_from(["a", "b", "`net pay`", "`convex`", "2", "0.5", "1e-7", "'it\"s'"]),
    lambda inner: st.one_of(
        st.tuples(
            inner, st.sampled_from([" + ", "-", "*", "/", "**", "^", "<", "==", "&", "|"]), inner
        ).map("".join),
        st.tuples(st.sampled_from(["(", "-(", "(!", "log(", "np.abs(", "min(a, "]), inner).map(
            "{0[0]}{0[1]})".format
        ),
    ),
    max_leaves=6,
)
term_templates = [
    "{}",
    "I({})",
    "({}):g",
    "lin({}, increasing)",
    "tc({}; z, convex, V=[1, 2])",
    "em(x, by={})",
    "(z + {})**2",
]
terms = st.builds(str.format, st.sampled_from(term_templates), expressions)


@seeded
@given(
    st.text()
    | token_sequences
    | token_sequences.map("y ~ {}".format)
    | st.lists(terms, min_size=1, max_size=3).map(lambda t: "y ~ " + " + ".join(t))
)
def test_any_text_parses_and_round_trips_or_raises(text):
    try:
        graph = sf.parse(text)
    except sf.FormulaError:
        reject()
    assert sf.parse(graph.text) == graph == sf.parse(str(graph))


arithmetic = st.recursive(
    st.sampled_from(["a", "b", "`net pay`", "`convex`"]),
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from("+-*/^"), inner)
        | st.builds(str.format, st.sampled_from(["-({})", "log({})", "min(0.5, {})"]), inner)
    ),
    max_leaves=6,
)


@seeded
@given(st.sampled_from(term_templates[1:]), arithmetic)
def test_valid_formulas_parse_and_round_trip(template, expression):
    graph = sf.parse("y ~ " + template.format(f"I({expression})"))
    assert sf.parse(graph.text) == graph == sf.parse(str(graph))


cells = st.sampled_from([0, 1, 2, 3, -1, 0.5, 1e6, 1e-3, np.nan]) | st.integers(-300, 300).map(
    lambda k: k / 7
)
rows = st.lists(
    st.tuples(cells, cells, cells, st.sampled_from([1, 1, 1, 0, 0.1, 5]), st.sampled_from("pq")),
    max_size=12,
)
MODELS = [
    "tc(a)",
    "tc(a, b)",
    "tc(a; b, V=2)",
    "tc(a, b, V=cv)",
    "tc(a, increasing) + b",
    "tc(a, by=g)",
    "em(a, b)",
    "mars(a, V=[1, 9])",
    "hk(a, b)",
    "axial(a, b)",
    "joint(a, b)",
    "maxmin(a)",
    "maxmin(a, b, K=2, L=1)",
    "a * g + b",
    "poly(a, 2) + log(b)",
]


@settings(seeded, max_examples=seeded.max_examples // 2)
@given(rows, st.sampled_from(MODELS))
@example([(int(a == 1), a, 0, 1, "p") for a in (0, 0, 0, 0, 2, 0.5, 1)], "tc(a)")
@example([(0, a, 0, 1, "p") for a in (0, 0, 0, 0, 1, 2)], "tc(a)")
def test_any_small_frame_is_certified_or_rejected(rows, terms):
    data = pd.DataFrame(rows, columns=list("yabwg"))
    try:
        res = sf.fit(f"y ~ {terms}", data, weights="w")
    except sf.DataError:
        reject()
    check_fit(res, data)


@pytest.mark.parametrize("terms", MODELS)
@settings(seeded, max_examples=seeded.max_examples // 50)
@given(seed=st.integers(0, 2**32), size=st.integers(30, 60))
def test_valid_frames_with_ties_are_fitted(terms, seed, size):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.integers(1, 20, (size, 4)) / 7, columns=list("yabw"))
    data["g"] = np.resize(["p", "q"], size)
    res = sf.fit(f"y ~ {terms}", data, weights="w")
    assert res.nobs == size
    check_fit(res, data)


def check_fit(res, data):
    """Every model contains the constant functions, so its loss is at most that of the mean."""
    used = data.loc[res.fittedvalues.index]
    tolerance = 1e-6 * used.y.abs().max()
    np.testing.assert_allclose(res.predict(used), res.fittedvalues, atol=tolerance, equal_nan=False)
    residual = used.y - res.fittedvalues
    deviation = used.y - np.average(used.y, weights=used.w)
    assert np.sqrt(used.w @ residual**2) <= np.sqrt(used.w @ deviation**2) + tolerance
    assert abs(np.average(residual, weights=used.w)) <= tolerance  # the intercept's normal equation
    assert str(res.summary())


SAVED = [
    json.loads(path.read_text())
    for path in sorted((Path(__file__).parent / "results/format1").glob("*.json"))
]
SAVED += [old | {"format": 2, "model": migrate_model(old["model"])} for old in SAVED]
invalid_values = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        3,
        10**12,
        0.5,
        "",
        "nan",
        "y ~ a",
        [],
        {},
        [[]],
        {"shape": [0], "float": []},
    ]
)


def save_and_load(document, directory):
    document["sha256"] = compute_checksum(document["model"])
    (directory / "model.json").write_text(json.dumps(document))
    return sf.load(directory / "model.json")


@pytest.mark.parametrize("document", SAVED)
def test_a_model_with_a_recomputed_checksum_loads(tmp_path, frame, document):
    res = save_and_load(copy.deepcopy(document), tmp_path)
    assert np.isfinite(res.get_prediction(frame[:3]).summary_frame()["mean"]).all()


@settings(seeded, max_examples=seeded.max_examples // 3)
@given(st.data())
def test_a_mutated_model_loads_completely_or_is_rejected(tmp_path, frame, data):
    document = copy.deepcopy(data.draw(st.sampled_from(SAVED)))
    parent, key = document, "model"
    for _ in range(data.draw(st.integers(1, 9))):
        if isinstance(node := parent[key], dict | list) and node:
            parent, key = (
                node,
                data.draw(
                    st.sampled_from(list(node) if isinstance(node, dict) else range(len(node)))
                ),
            )
    parent[key] = data.draw(invalid_values)
    with np.errstate(all="ignore"):
        try:
            res = save_and_load(document, tmp_path)
            intervals = res.get_prediction(frame[:3]).summary_frame()
        except sf.ShapeformError:
            reject()
        assert len(intervals) == 3
        assert str(res.summary())
