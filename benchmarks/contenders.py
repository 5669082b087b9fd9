"""One timed run of plait or of transformers' Trainer, as a rank under torchrun.

Both warm up, then train one whole epoch of the same rows, decoding images as they go, with fused
AdamW and clipping. The first rank writes the epoch's seconds to `result.json`.
"""

import json
import os
import sys
import time
from pathlib import Path

import peft
import torch
import transformers
from PIL import Image

import plait
from benchmarks.workload import BATCH, WHOLE

WARMUP_STEPS = 1
LOOKAHEAD = 2
LEARNING_RATE = 1e-4
RANK = 16


def run_plait(folder: Path, steps: int, device: str, precision: str, strategy: str, lora: bool) -> float:
    recipe = {
        "model": {
            "pretrained": str(folder / "model"),
            "lora": {"rank": RANK, "alpha": 2 * RANK} if lora else None,
        },
        # In file order, so that any `steps` steps in a row are one epoch.
        "data": {"path": str(folder / "rows.jsonl"), "shuffle": False},
        "train": {
            "steps": WARMUP_STEPS + steps,
            "global_batch": BATCH,
            "lr": LEARNING_RATE,
            "precision": precision,
        },
        "parallel": {
            "device_type": device,
            "strategy": strategy,
            "layout": {"vision": WHOLE, "backbone": WHOLE},
            "schedule": {"lookahead": LOOKAHEAD},
        },
        "output": str(folder / "plait"),
    }
    # plait decodes ahead, so the run must go on for the timed steps to pay for a whole epoch of decoding.
    recipe["train"]["steps"] += LOOKAHEAD
    metrics = plait.train(recipe, restart=True).with_name("metrics.jsonl")
    return sum(
        json.loads(line)["step_s"] for line in metrics.read_text().splitlines()[WARMUP_STEPS:-LOOKAHEAD]
    )


class Conversations(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processor = transformers.AutoProcessor.from_pretrained(folder / "model")
        self.rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        question, answer = (turn["content"] for turn in self.rows[index]["messages"])
        images = [Image.open(self.folder / name) for name in self.rows[index]["images"]]
        turns = [
            {
                "role": "user",
                "content": [*[{"type": "image"}] * len(images), _text(question.replace("<image>", ""))],
            },
            {"role": "assistant", "content": [_text(answer)]},
        ]
        row = self.processor(
            text=self.processor.apply_chat_template(turns), images=images or None, return_tensors="pt"
        )
        ids = row["input_ids"][0]
        # The answer's words and its end token, which one newline follows.
        supervised = slice(-len(answer.split()) - 2, -1)
        labels = torch.full_like(ids, -100)
        labels[supervised] = ids[supervised]
        return {
            "input_ids": ids,
            "labels": labels,
            **({"pixel_values": row["pixel_values"][0]} if images else {}),
        }


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def collate(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    def padded(tensors: list[torch.Tensor], value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    # Padding is on the right, which causal attention never sees: with no mask, Trainer gets the fast kernel.
    batch = {
        "input_ids": padded([row["input_ids"] for row in rows], 0),
        "labels": padded([row["labels"] for row in rows], -100),
    }
    if shown := [row["pixel_values"] for row in rows if "pixel_values" in row]:
        # The model drops all-zero images before its encoder.
        batch["pixel_values"] = padded([row.get("pixel_values", shown[0][:0]) for row in rows], 0)
    return batch


class EpochClock(transformers.TrainerCallback):
    """Cuts the first epoch short, as the warm-up, and times the second."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.marks: list[float] = []

    def on_step_end(self, args, state, control, **_) -> None:
        if state.global_step in (WARMUP_STEPS, WARMUP_STEPS + self.steps):
            if args.device.type == "cuda":
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())
            control.should_epoch_stop = True


def run_trainer(
    folder: Path, steps: int, device: str, precision: str, sampler: str, batch: int, workers: int, lora: bool
) -> float:
    clock = EpochClock(steps)
    arguments = transformers.TrainingArguments(
        output_dir=str(folder / "trainer"),
        num_train_epochs=2,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=BATCH // (batch * int(os.environ["WORLD_SIZE"])),
        train_sampling_strategy=sampler,
        dataloader_num_workers=workers,
        dataloader_persistent_workers=workers > 0,
        dataloader_pin_memory=device == "cuda",
        learning_rate=LEARNING_RATE,
        optim="adamw_torch_fused",
        use_cpu=device == "cpu",
        bf16=precision == "bf16",
        ddp_backend="gloo" if device == "cpu" else None,
        # A batch without images leaves the encoder unused.
        ddp_find_unused_parameters=not lora,
        remove_unused_columns=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder / "model", attn_implementation="sdpa"
    )
    model.config.use_cache = False
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=r".*text_model.*_proj")
        )
    dataset = Conversations(folder)
    transformers.Trainer(
        model, arguments, data_collator=collate, train_dataset=dataset, callbacks=[clock]
    ).train()
    start, end = clock.marks
    return end - start


def main() -> None:
    folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    seconds = (run_plait if "strategy" in settings else run_trainer)(folder, **settings)
    if os.environ["RANK"] == "0":
        gpu_bytes = torch.cuda.max_memory_allocated() if settings["device"] == "cuda" else 0
        (folder / "result.json").write_text(json.dumps({"seconds": seconds, "gpu_bytes": gpu_bytes}))


if __name__ == "__main__":
    main()
