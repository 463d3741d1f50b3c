import pytest

import realplan


@pytest.fixture
def saved(tmp_path):
    def save(content, name="run.log"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.fixture
def diagnosed(saved):
    return lambda text, **options: realplan.diagnose(saved(text), **{"device": "h100"} | options)


@pytest.fixture
def without_changes(monkeypatch):
    """Skip pricing the changes, which takes most of a diagnosis."""
    monkeypatch.setattr("realplan.planner.diagnosis.from_log.faster_configs", lambda *_: [])
