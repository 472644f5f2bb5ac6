import pytest

import rollstore
from rollstore_contrib.data import import_data


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def imported(opened):
    """Imports into a new buffer, and gives that with the report."""

    def run(source, **options):
        buffer = opened(rollstore.open())
        return buffer, import_data(source, buffer, **options)

    return run


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
