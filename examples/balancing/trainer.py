"""transformers' Trainer: torchrun --nproc-per-node 2 examples/balancing/trainer.py --balance"""

import tempfile
import time

import toy
from transformers import Trainer, TrainingArguments

from plait.balancing import post_balance


class BalancedTrainer(Trainer):
    def get_train_dataloader(self):  # Only for training, since evaluation counts on each rank's rows.
        plain = self.data_collator
        self.data_collator = lambda rows: plain(
            post_balance(rows, [*map(toy.length, rows)], padded=True).items
        )
        loader = super().get_train_dataloader()
        self.data_collator = plain
        return loader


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
model, kind = toy.model(), BalancedTrainer if options.balance else Trainer
trainer = kind(model, arguments, data_collator=toy.collate, train_dataset=toy.samples(options))
began = time.perf_counter()
trainer.train()
toy.finish(model, began, options)
