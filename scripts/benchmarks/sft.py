"""Time an epoch of `python -m recipes.sft fit` against one of TRL's SFTTrainer, each in a process of its own."""

import json
import random
from typing import Any, Literal

import torch

from benchmarks.flops import describe_rate
from benchmarks.inputs import cut_into_pieces, read_instructions
from benchmarks.processes import TRL_PROGRAM, Cost, measure, timed_fit
from datamodules.text import Conversation
from modules.backbone import ModelSource

BATCH_SIZE = 8
LONG_BATCH_SIZE = 2
LONG_ROWS = 16
LONG_TOKENS = 1024
Arrangement = Literal["padded", "by_length", "padding_free", "packed"]


def sft(
    path: str | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rows: int | None = None,
    bf16: bool | None = None,
    arrangements: tuple[Arrangement, ...] = ("by_length", "padding_free", "packed"),
) -> dict[str, Any]:
    """Train a rank-16 adapter with AdamW on a CPU: on short instructions, a tenth of those, and long unshared text.

    Args:
        path: A file of instructions. By default the preferences set under GLASSFIT_TEST_DATA.
        model: A hub id or a local folder.
        rows: How many rows to draw from the file. By default all.
        bf16: Whether both sides train in bf16. By default they do if the CPU has it, since both are then faster.
        arrangements: TRL's ways of batching. The fastest sets the time to beat, and the smallest the memory.
            `padded`, its own default, only pads more than `by_length`.
    """
    bf16 = torch.cpu._is_avx512_bf16_supported() if bf16 is None else bf16
    examples = read_instructions(path)
    examples = random.Random(0).sample(examples, rows or len(examples))
    tokenizer = ModelSource(model).chat.tokenizer
    short_rows = [{"prompt": example.messages[:-1], "completion": example.messages[-1:]} for example in examples]
    long_rows = [{"text": text} for text in cut_into_pieces(examples, tokenizer, [LONG_TOKENS - 8] * LONG_ROWS)]
    trl_settings = _trl_settings(examples, tokenizer)

    def measure_glassfit(label: str, data: list[Any], batch_size: int) -> Cost:
        flags = [f"--model.name={model}", f"--data.batch_size={batch_size}"]
        return measure(f"glassfit, {label}", data, timed_fit("sft", bf16, *flags))

    def measure_trl(label: str, data: list[Any], batch_size: int, **settings: Any) -> Cost:
        config = json.dumps({"output_dir": "{out}", "bf16": bf16, "per_device_train_batch_size": batch_size} | settings)
        return measure(f"TRL, {label}", data, [TRL_PROGRAM, "sft", model, "{data}", config])

    short = measure_glassfit("short rows", short_rows, BATCH_SIZE)
    tenth = measure_glassfit("a tenth of them", short_rows[: len(short_rows) // 10], BATCH_SIZE)
    trl_short = {
        name: measure_trl(f"short rows, {name}", short_rows, BATCH_SIZE, **trl_settings[name]) for name in arrangements
    }
    long = measure_glassfit("long rows", long_rows, LONG_BATCH_SIZE)
    trl_long = measure_trl("long rows", long_rows, LONG_BATCH_SIZE)

    fastest = min(trl_short, key=lambda name: trl_short[name].seconds)
    metrics = {
        "glassfit_rows_per_second": len(short_rows) / short.seconds,
        "trl_rows_per_second": len(short_rows) / trl_short[fastest].seconds,
        "memory_ratio": min(cost.gigabytes for cost in trl_short.values()) / short.gigabytes,
        "long_ratio": trl_long.seconds / long.seconds,
        "long_memory_ratio": trl_long.gigabytes / long.gigabytes,
        "time_growth_at_ten_times": short.seconds / tenth.seconds,
        "memory_growth_at_ten_times": short.gigabytes / tenth.gigabytes,
        **describe_rate(short.flops / short.seconds, torch.bfloat16 if bf16 else torch.float32),
        "ratio": trl_short[fastest].seconds / short.seconds,
    }
    rounded = {name: round(metric, 2) for name, metric in metrics.items()}
    return {"rows": len(short_rows), "bf16": bf16, "trl_best": fastest} | rounded


def _trl_settings(examples: list[Conversation], tokenizer: Any) -> dict[Arrangement, dict[str, Any]]:
    """Return the arguments of `SFTConfig` for each way of batching."""
    lengths = [len(tokenizer.apply_chat_template(example.messages)["input_ids"]) for example in examples]
    # A step has four packs, of two rows each on average. No pack is so short that a row is cut.
    pack_length = max(*lengths, 2 * sum(lengths) // len(lengths))
    return {
        "padded": {},
        "by_length": {"train_sampling_strategy": "group_by_length"},
        "padding_free": {"padding_free": True, "max_length": None},
        "packed": {"packing": True, "max_length": pack_length, "per_device_train_batch_size": BATCH_SIZE // 2},
    }
