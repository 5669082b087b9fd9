"""A plain DDP loop: torchrun --nproc-per-node 2 examples/balancing/ddp.py --balance"""

import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
import toy

from plait.balancing import post_balance

options = toy.options()
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(toy.model(), find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters(), toy.LEARNING_RATE)
own = toy.samples(options)[dist.get_rank() :: dist.get_world_size()]

began = time.perf_counter()
for rows in torch.utils.data.DataLoader(own, toy.PER_RANK, collate_fn=list):
    if options.balance:  # The whole change.
        rows = post_balance(rows, list(map(toy.length, rows)), attention=3e-4).items
    # Each token counts the same wherever it is computed, so moving a sample changes no gradient.
    tokens = sum((row["labels"] != -100).sum() for row in rows)
    dist.all_reduce(tokens)
    for row in rows:
        with nullcontext() if row is rows[-1] else model.no_sync():
            model(**toy.collate([row]), num_items_in_batch=tokens / dist.get_world_size()).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
toy.finish(model.module, began, options)
