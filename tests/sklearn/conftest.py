import pytest

from nonvacuous.training import tuning


@pytest.fixture
def untuned(monkeypatch):
    """Skips the tuner's trial runs, which would treble the time of a test that is not about them."""
    monkeypatch.setattr(tuning, "choose", lambda *_, **__: tuning.Choices((), 1.0, -10.0, 1.0))
