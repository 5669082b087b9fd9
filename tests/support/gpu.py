"""The device of the tests that `make gpu` runs. In its tiny stages, a few of their cases run on the CPU."""

import os

import pytest
import torch

TINY = "PLAIT_TINY_STAGE" in os.environ
DEVICE = "cpu" if TINY else "cuda"
_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

needs_gpu = pytest.mark.skipif(TINY or not torch.cuda.is_available(), reason="needs a GPU")
needs_device = pytest.mark.skipif(not (TINY or torch.cuda.is_available()), reason="needs a GPU")


def few_if_tiny(cases, count=1):
    return list(cases)[: count if TINY else None]


def share_gpus() -> None:
    """A rank under torchrun calls this before it takes its device. With a GPU each, the ranks share none."""
    os.environ.update(_LOOPBACK)
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if 0 < gpus < int(os.environ["WORLD_SIZE"]):
        os.environ.update(
            LOCAL_RANK=str(rank % gpus),
            # NCCL refuses two ranks on one GPU of one host. Between what it takes for hosts, it uses sockets.
            NCCL_HOSTID=f"rank-{rank}",
            NCCL_NET="Socket",
            NCCL_MAX_NCHANNELS="2",
        )
