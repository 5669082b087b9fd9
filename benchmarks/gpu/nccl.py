"""NCCL between more ranks than there are GPUs. Under torchrun, this is a smoke test of a few all-reduces."""

import argparse
import faulthandler
import os
import time
from statistics import mean

import torch
import torch.distributed as dist

from tests.support.gpu import share_gpus

_ROUNDS, _NUMBERS, _MOST_SECONDS = 20, 2**18, 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="over gloo, on the CPU")
    tiny = parser.parse_args().tiny
    # NCCL's own start has no time limit.
    faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
    share_gpus()
    if not tiny:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if tiny else "nccl")
    rank, ranks, seconds = dist.get_rank(), dist.get_world_size(), []
    for _ in range(_ROUNDS):
        values, began = torch.full([_NUMBERS], rank + 1.0, device="cpu" if tiny else "cuda"), time.monotonic()
        dist.all_reduce(values)
        if not (values == ranks * (ranks + 1) / 2).all():
            raise RuntimeError(f"rank {rank} got a wrong sum: {values}")
        seconds.append(time.monotonic() - began)
    if rank == 0:
        where = "the CPU" if tiny else f"{min(ranks, torch.cuda.device_count())} of this machine's GPUs"
        print(
            f"An all-reduce of 1 MiB over {dist.get_backend()}, among {ranks} ranks on {where}, is right. "
            f"The first took {seconds[0]:.2f} s, and the others {1000 * mean(seconds[1:]):.1f} ms each."
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
