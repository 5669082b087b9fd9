"""transformers' Trainer: torchrun --nproc-per-node 2 examples/balancing/trainer.py --balance"""

import tempfile
import time

import toy
from transformers import Trainer, TrainingArguments

from plait.balancing import post_balance


def balanced(rows):  # This, as the collator, is the whole change.
    return toy.collate(post_balance(rows, list(map(toy.length, rows)), padded=True).items)


options = toy.options()
arguments = TrainingArguments(
    tempfile.gettempdir(),
    num_train_epochs=1,
    per_device_train_batch_size=toy.PER_RANK,
    optim="sgd",
    learning_rate=toy.LEARNING_RATE,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=True,
    remove_unused_columns=False,
    save_strategy="no",
    report_to="none",
)
model, collator = toy.model(), balanced if options.balance else toy.collate
trainer = Trainer(model, arguments, data_collator=collator, train_dataset=toy.samples(options))
began = time.perf_counter()
trainer.train()
toy.finish(model, began, options)
