"""Runs a function in several processes, joined by a Gloo group on the loopback interface."""

import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import eigenspan

TIMEOUT_SECONDS = 180
ROOT = Path(__file__).parents[1]
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(Path(eigenspan.__file__).parents[1]), str(ROOT)]),
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


def run_ranks(function, world_size, directory, imports=()):
    """Each rank's result of `function(rank, directory)`.

    One new process imports the function's module and `imports`, and then forks the ranks.
    """
    arguments = [function.__module__, function.__name__, f"{world_size}", directory, *imports]
    command = [sys.executable, "-m", __name__, *arguments]
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True, timeout=2 * TIMEOUT_SECONDS)
    return [pickle.loads((directory / f"{rank}.pickle").read_bytes()) for rank in range(world_size)]


def fork_ranks(module_name, function_name, world_size, directory, *imports):
    function = getattr(importlib.import_module(module_name), function_name)
    for name in imports:
        importlib.import_module(name)
    processes = [
        multiprocessing.get_context("fork").Process(
            target=run_rank, args=(function, rank, int(world_size), Path(directory)), daemon=True
        )
        for rank in range(int(world_size))
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(TIMEOUT_SECONDS)
        assert process.exitcode == 0


def run_rank(function, rank, world_size, directory):
    import torch.distributed as dist

    store, timeout = f"file://{directory}/store", timedelta(seconds=TIMEOUT_SECONDS / 2)
    dist.init_process_group("gloo", store, timeout, world_size=world_size, rank=rank)
    result = function(rank, directory)
    dist.barrier()
    dist.destroy_process_group()
    (directory / f"{rank}.pickle").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    fork_ranks(*sys.argv[1:])
