"""One exact PCA of a network's activations, gathered by several processes.

    torchrun --standalone --nproc-per-node 2 examples/torchrun_pca.py pca.safetensors

Each process takes a GPU if there are enough, and the CPU otherwise.
"""

import argparse
import os

import torch
import torch.distributed as dist

from eigenspan import PCA, Moments
from eigenspan.distributed import all_reduce


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", help="where to save the model")
    output = parser.parse_args().output

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = "cuda" if on_gpu else "cpu"
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # The same network and data on every rank.
    network = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU()).to(device)
    sequences = torch.randn(1001, 32, 16)

    moments = Moments()
    network.register_forward_hook(lambda module, inputs, hidden: moments.update(hidden))
    with torch.inference_mode():
        # DistributedSampler would pad the shards with repeats. These need not be equal.
        for batch in sequences[rank::ranks].split(50):
            network(batch.to(device))

    merged = all_reduce(moments)
    if rank == 0:
        pca = PCA(16).fit(merged)
        pca.save(output)
        fraction = float(pca.explained_variance_ratio_.sum())
        print(f"{merged.count} tokens from {ranks} ranks; 16 components hold {fraction:.1%}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
