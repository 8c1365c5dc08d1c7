import pytest

from .helpers import Runner

for module in "pyarrow", "xopen", "chardet":
    pytest.importorskip(module)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Runner(capsys)


@pytest.fixture(params=["one block", "many blocks"])
def block_size(request, monkeypatch):
    """Run a test again with blocks so small that rows, quotes and characters straddle them."""
    if request.param == "many blocks":
        monkeypatch.setattr("eigenspan.cli.text.BLOCK_BYTES", 251)
        for module in "arrays", "parquet", "workbook":
            monkeypatch.setattr(f"eigenspan.cli.{module}.BATCH_CELLS", 0)
