"""One timed run of transformers' Trainer, or of TRL's SFTTrainer."""

import json
import math
import os
import time
from pathlib import Path

import torch
import transformers
from PIL import Image
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.workload import LEARNING_RATE, LORA_RANK, WARMUP_STEPS
from plait.devices import describe

COLUMNS = ("input_ids", "labels", "pixel_values", "image_grid_thw", "mm_token_type_ids")
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ONLY_LIGERS_LOSS = dict.fromkeys(("rope", "rms_norm", "layer_norm", "swiglu"), False)
_ENVIRONMENT = {
    # Otherwise cuDNN plans anew for each length.
    "TORCH_CUDNN_SDPA_AVOID_RECOMPILE": "1",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    # With `torch_compile`, accelerate then compiles a block at a time, for all lengths, as plait does.
    "ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION": "1",
    "ACCELERATE_DYNAMO_USE_DYNAMIC": "1",
}


class Conversations(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processor = transformers.AutoProcessor.from_pretrained(folder / "model")
        self.rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor | None]:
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
        ids = row["input_ids"]
        # The answer and its end token, which one newline follows.
        supervised = slice(-len(self.processor.tokenizer.tokenize(f" {answer}")) - 2, -1)
        row["labels"] = torch.full_like(ids, -100)
        row["labels"][0, supervised] = ids[0, supervised]
        return {name: row.get(name) for name in COLUMNS} | {"input_ids": ids[0]}

    def for_trl(self):
        import datasets

        def read(batch: dict[str, list[int]]) -> dict[str, list]:
            rows = [self[index] for index in batch["index"]]
            return {name: [row[name] for row in rows] for name in COLUMNS}

        return datasets.Dataset.from_dict({"index": range(len(self))}).with_transform(read)


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def collate(rows: list[dict[str, torch.Tensor | None]]) -> dict[str, torch.Tensor]:
    def padded(tensors: list[torch.Tensor], value: int = 0) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    # Padding is on the right, which causal attention never sees: with no mask, Trainer gets the fast kernel.
    batch = {
        "input_ids": padded([row["input_ids"] for row in rows]),
        "labels": padded([row["labels"][0] for row in rows], -100),
    }
    shown = [row for row in rows if row["pixel_values"] is not None]
    if shown and shown[0]["image_grid_thw"] is not None:
        batch |= {
            name: torch.cat([row[name] for row in shown]) for name in ("pixel_values", "image_grid_thw")
        }
        batch["mm_token_type_ids"] = padded([row["mm_token_type_ids"][0] for row in rows])
    elif shown:
        # The model drops all-zero images before its encoder.
        none = shown[0]["pixel_values"][:, :0]
        batch["pixel_values"] = padded(
            [(none if row["pixel_values"] is None else row["pixel_values"])[0] for row in rows]
        )
    return batch


def collate_for_trl(rows: list[dict[str, torch.Tensor | None]]) -> dict[str, torch.Tensor]:
    """It insists on a mask. One that hides nothing keeps the fast kernel."""
    batch = collate(rows)
    return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}


class EpochClock(transformers.TrainerCallback):
    """Warms up on the first epoch, and times the second.

    With `steady` the first epoch is whole, and the clock starts once the second's first rows are loaded,
    since in a long epoch the loader processes would be ahead. Otherwise the first is cut short.
    """

    def __init__(self, steps: int, steady: bool) -> None:
        self.steps, self.steady = steps, steady
        self.warm_up = steps if steady else WARMUP_STEPS
        self.start = self.end = math.nan

    def on_step_begin(self, args, state, control, **_) -> None:
        if self.steady and state.global_step == self.warm_up:
            # Compiling must not be timed. plait, too, runs late shapes eagerly.
            torch.compiler.set_stance("eager_on_recompile")
            self.start = _now(args.device)

    def on_step_end(self, args, state, control, **_) -> None:
        if state.global_step == self.warm_up:
            self.start, control.should_epoch_stop = _now(args.device), True
        elif state.global_step == self.warm_up + self.steps:
            self.end, control.should_epoch_stop = _now(args.device), True


def _now(device: torch.device) -> float:
    describe(device).synchronize()
    return time.perf_counter()


def run_peer(
    folder: Path,
    steps: int,
    global_batch: int,
    device: str,
    precision: str,
    lora: bool,
    peer: str,
    sampler: str,
    batch: int,
    workers: int,
    recompute: bool = False,
    attention: str | None = None,
    liger: str | None = None,
    compiled: bool = False,
    steady: bool = False,
) -> dict[str, float]:
    """`attention` is a GPU's kernel: cuDNN, or flash, which is FlashAttention's own package where installed.

    `liger` is `all` its kernels, or only its fused `loss`. `steady` is for few steps: see `EpochClock`.
    """
    os.environ.update(_ENVIRONMENT)
    accumulated = global_batch // (batch * int(os.environ.get("WORLD_SIZE", 1)))
    arguments = {
        "output_dir": str(folder / "trainer"),
        "num_train_epochs": 2,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulated,
        "train_sampling_strategy": sampler,
        "dataloader_num_workers": workers,
        "dataloader_persistent_workers": workers > 0,
        # Trainer takes all of a step's batches before it computes, so the loader must hold as many.
        "dataloader_prefetch_factor": max(2, math.ceil(accumulated / workers)) if steady else None,
        # A run that a fork server began would otherwise import everything again in each process.
        "dataloader_multiprocessing_context": "fork" if steady else None,
        "dataloader_pin_memory": device == "cuda",
        "gradient_checkpointing": recompute,
        "use_liger_kernel": liger is not None,
        "liger_kernel_config": _ONLY_LIGERS_LOSS if liger == "loss" else None,
        "torch_compile": compiled,
        "learning_rate": LEARNING_RATE,
        "optim": "adamw_torch_fused",
        "use_cpu": device == "cpu",
        "bf16": precision == "bf16",
        "ddp_backend": "gloo" if device == "cpu" and "RANK" in os.environ else None,
        # A batch without images leaves the encoder unused.
        "ddp_find_unused_parameters": not lora,
        "remove_unused_columns": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    dataset, clock, model = Conversations(folder), EpochClock(steps, steady), _model(folder, lora, attention)
    if peer == "TRL":
        import trl

        # Its packing and padding-free batches refuse images. Its loss is fused and chunked by default.
        config = trl.SFTConfig(
            **arguments,
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        # Given the processor, its samplers would take the lengths from the pixels.
        tokenizer = dataset.processor.tokenizer
        trainer = trl.SFTTrainer(
            model, config, collate_for_trl, dataset.for_trl(), None, tokenizer, callbacks=[clock]
        )
    else:
        config = transformers.TrainingArguments(**arguments)
        trainer = transformers.Trainer(model, config, collate, dataset, callbacks=[clock])
    backends = [SDPBackend.CUDNN_ATTENTION, *_WITHOUT_CUDNN] if attention == "cuDNN" else _WITHOUT_CUDNN
    with sdpa_kernel(backends, set_priority=True):
        trainer.train()
    if compiled and not counters["stats"]["unique_graphs"]:
        raise RuntimeError("torch_compile compiled nothing")
    return {"seconds": clock.end - clock.start}


def _implementation(attention: str | None) -> str:
    if attention == "flash" and transformers.utils.is_flash_attn_3_available():
        return "flash_attention_3"
    if attention == "flash" and transformers.utils.is_flash_attn_2_available():
        return "flash_attention_2"
    return "sdpa"


def _model(folder: Path, lora: bool, attention: str | None) -> torch.nn.Module:
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder / "model", dtype=torch.float32, attn_implementation=_implementation(attention)
    )
    model.config.use_cache = model.config.get_text_config().use_cache = False
    if not lora:
        return model
    import peft

    targets = r".*(text|language)_model.*_proj"
    return peft.get_peft_model(
        model, peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=targets)
    )
