"""Memory limits are found, and checked before the work starts."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from eigenspan import PCA
from eigenspan._backends import memory

from ..reference import generate_gaussian

CGROUP_LAYOUTS = {
    "version 2, nested": {
        "proc/self/cgroup": "0::/jobs/42/step\n",
        "sys/fs/cgroup/jobs/memory.max": "900\n",
        "sys/fs/cgroup/jobs/42/memory.max": "700\n",
        "sys/fs/cgroup/jobs/42/step/memory.max": "max\n",
    },
    "version 1, in a container": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "700\n",
    },
}


@pytest.mark.parametrize("layout", CGROUP_LAYOUTS)
def test_cgroup_limits(tmp_path, layout):
    assert memory.read_cgroup_limits(tmp_path) == []
    for name, text in CGROUP_LAYOUTS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(memory.read_cgroup_limits(tmp_path)) == 700


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_address_space_limit():
    script = """
import resource, numpy as np, pytest
from eigenspan import Moments
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
with pytest.raises(MemoryError, match="columns would fit"):
    Moments.of(np.zeros((2, 12_000)))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_first_batch_check_covers_the_solve(monkeypatch):
    X = generate_gaussian(1000, 900) * np.logspace(-5, 5, 900)
    PCA().fit([X[:, :200]])  # Imports are not the fit's memory.
    tracemalloc.start()
    try:
        PCA().fit([X])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(memory, "get_host_memory_bytes", lambda: peak_bytes)
    for rule in (None, 899):
        with pytest.raises(MemoryError, match="900 columns"):
            PCA(rule).partial_fit(X[:1])
