import os
import subprocess
import sys

import pytest
from matplotlib.text import Text

import shapeform as sf

NAME = "<b>50% & $a_1^$ \\input{x}"


@pytest.fixture
def markup_name_fit(frame):
    return sf.fit(f"y ~ tc(`{NAME}`) + `{NAME}`:b + g", frame.rename(columns={"a": NAME}))


@pytest.mark.parametrize(
    ("option", "form"), [("", "Effective df"), (", smooth=none", "Active knots")]
)
def test_text_keeps_to_80_columns(frame, option, form):
    frame = frame.assign(**{"long " * 20: frame.b * 1e-9, "y": frame.y * -1e12})
    text = str(
        sf.fit(f"y ~ tc(a, c, by=g{option}) + `{'long ' * 20}`:h + k + I(2 * k)", frame).summary()
    )
    assert max(map(len, text.splitlines())) <= 80
    for words in ("std err", "P>|t|", "AIC", "Curvature test", "not identified", form):
        assert words in text


def test_names_stay_text(markup_name_fit):
    for document in (markup_name_fit.summary(), sf.summary_table([markup_name_fit])):
        assert "<b>50" not in document._repr_html_()
        assert "&lt;b&gt;50% &amp;" in document._repr_html_()
        assert r"\input" not in document.as_latex()
        assert r"50\% \& \$a\_1" in document.as_latex()
    figure = markup_name_fit.plot()
    figure.canvas.draw()
    assert figure.axes[0].get_xlabel() == NAME


def test_maxmin_has_no_information_criteria(frame):
    assert "AIC:n/a" in "".join(str(sf.fit("y ~ maxmin(a, pieces=2)", frame).summary()).split())


def test_summary_table(frame):
    fits = [sf.fit("y ~ a + b + g", frame), sf.fit("y ~ tc(a) + b", frame, cluster="k")]
    lines = str(sf.summary_table(fits, keep=["g", "b"], labels={"b": "Bonus"})).splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines}
    assert rows["Bonus"] == [f"{res.params.b:.4f}***" for res in fits]
    assert "g[T.west]" in rows
    assert "Intercept" not in rows
    assert rows["Observations"] == ["200", "200"]
    with pytest.raises(sf.ConfigError, match="which no model has"):
        sf.summary_table(fits, keep=["bb"])


@pytest.mark.parametrize(
    ("terms", "kind", "labels"),
    [
        ("tc(log(a)) + em(b, by=h)", None, [("log(a)", "effect on y"), ("b", "effect on y")]),
        ("tc(a, c; k)", "curves", [("a", "effect on y"), ("c", "effect on y")]),
        ("axial(a, c)", "contour", [("a", "c"), ("", "effect on y")]),
        ("tc(a, c)", "surface", [("a", "c")]),
        ("maxmin(a, b, K=2, L=2)", "cells", [("a", "b")]),
        ("maxmin(a, average=2)", None, [("a", "effect on y")]),
        ("tc(a, V=cv)", "path", [("bound V", "held-out loss")]),
        (
            "a",
            None,
            [
                ("fitted y", "residual"),
                ("fitted y", "absolute residual"),
                ("normal quantile", "residual"),
            ],
        ),
    ],
)
def test_plots_name_their_axes(frame, terms, kind, labels):
    figure = sf.fit(f"y ~ {terms}", frame).plot(kind)
    figure.canvas.draw()
    assert [(axes.get_xlabel(), axes.get_ylabel()) for axes in figure.axes] == labels


@pytest.mark.parametrize("kind", ["curves", "contour", "surface"])
def test_markup_is_escaped_in_legends_and_on_every_axis(frame, kind):
    data = frame.rename(columns={"a": NAME, "y": f"y{NAME}"})
    figure = sf.fit(f"`y{NAME}` ~ tc(`{NAME}`, c)", data).plot(kind)
    figure.canvas.draw()
    named = [text for text in figure.findobj(Text) if "$a_1^$" in text.get_text()]
    assert len(named) >= 3
    assert not any(text.get_parse_math() for text in named)


def test_a_log_axis_set_afterwards_shows_powers_of_ten(markup_name_fit):
    figure = markup_name_fit.plot()
    figure.axes[0].set(xscale="log", xlim=(1, 1000))
    figure.canvas.draw()
    labels = figure.axes[0].get_xticklabels()
    assert all("mathdefault" in text.get_text() and text.get_parse_math() for text in labels)


NOTEBOOK = """
import os
os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

shell = InteractiveShell.instance()
shell.enable_gui = lambda gui: None
shell.display_formatter.active_types = shell.display_formatter.format_types
shell.run_cell("import shapeform as sf, matplotlib.pyplot as plt")
shell.run_cell("res = sf.fit('y ~ spline(x)', {'x': range(30), 'y': [x**0.5 for x in range(30)]})")
for cell in ("res.plot()", "lines = plt.plot([1, 2])", "figure = res.plot()", "res.plot()"):
    with capture_output() as captured:
        shell.run_cell(cell).raise_error()
    values = captured.stdout.count("Axes>")  # a cell's own value is printed, not published
    print(values + sum("image/png" in output.data for output in captured.outputs))
"""


def test_a_notebook_shows_each_plot_once(tmp_path):
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    plot_counts = subprocess.check_output(
        [sys.executable, "-c", NOTEBOOK], env=environment, text=True
    )
    assert plot_counts.split() == ["1", "1", "1", "1"]
