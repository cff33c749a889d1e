import pytest


@pytest.fixture(autouse=True)
def temporary_working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
