import pytest

from elastic.data import read_table


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(folder))
    return folder / "tables"


@pytest.fixture
def read(tmp_path):
    """The rows of a file with this content."""

    def rows(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_table(tmp_path / name, **options))

    return rows
