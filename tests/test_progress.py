import sys

import pytest

import shapeform as sf
from shapeform import progress


@pytest.mark.parametrize(
    ("is_terminal", "delay", "is_visible"), [(True, 0, True), (False, 0, False), (True, 60, False)]
)
def test_progress_is_displayed_only_for_a_long_fit_on_a_terminal(
    frame, capsys, monkeypatch, is_terminal, delay, is_visible
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "_DELAY", delay)
    sf.fit("y ~ tc(a)", frame)
    assert ("step" in capsys.readouterr().err) == is_visible
