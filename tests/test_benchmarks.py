"""Every benchmark runs at a small size, the GPU's on CPU tensors."""

import pkgutil
import re

import pytest

from benchmarks import __main__ as command
from benchmarks import calibrate, harness, suites


@pytest.mark.slow
@pytest.mark.parametrize("suite", [module.name for module in pkgutil.iter_modules(suites.__path__)])
def test_suite(suite, monkeypatch):
    pytest.importorskip("torch")
    results = {}
    monkeypatch.setattr(harness, "report", results.__setitem__)
    monkeypatch.setattr(harness, "release_memory", lambda: None)
    monkeypatch.setattr("benchmarks.machine.release_memory", lambda: None)
    assert command.main([suite, "--small"]) == 0
    assert results
    for name, result in results.items():
        assert result["implementations"][harness.OURS]["error"] <= harness.TOLERANCE, name


def test_measured_product_errors_are_within_their_bound(capsys):
    calibrate.main(["--rows", "5000"])
    pairs = re.findall(r"float32 (\d+) of (\d+)", capsys.readouterr().out)
    assert len(pairs) == 6 and all(0 < int(error) <= int(bound) for error, bound in pairs)
