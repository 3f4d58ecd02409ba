from unittest.mock import Mock

import pytest
from matplotlib.figure import Figure


@pytest.fixture
def skip_rendering(monkeypatch):
    """Leave a report's images empty, for tests that read only its text and tables."""
    monkeypatch.setattr(Figure, "savefig", Mock())
