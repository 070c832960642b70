"""An epoch of `python -m recipes.sft fit` against one of TRL's SFTTrainer, each in a process of its own."""

import json
import random
from typing import Any, Literal

import torch

from benchmarks import instructions
from benchmarks.flops import describe_rate
from benchmarks.processes import SCRIPTS, Cost, measure, timed_fit
from modules.backbone import ModelSource

BATCH, LONG_BATCH, LONG_ROWS, LONG_TOKENS = 8, 2, 16, 1024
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
        path: A file of instructions. By default the preferences set under GLASSFIT_TEST_DATA or ../shared/data.
        model: The model.
        rows: How many to draw from the file. By default all.
        bf16: For both sides. By default if the CPU has it, since both are then faster with it.
        arrangements: TRL's ways of batching. The fastest sets the time to beat, and the smallest the memory.
            `padded`, its own default, only pads more than `by_length`.
    """
    bf16 = torch.cpu._is_avx512_bf16_supported() if bf16 is None else bf16
    examples = instructions(path)
    examples = random.Random(0).sample(examples, rows or len(examples))
    short = [{"prompt": each.messages[:-1], "completion": each.messages[-1:]} for each in examples]
    tokenizer = ModelSource(model).chat.tokenizer
    lengths = [len(tokenizer.apply_chat_template(each.messages)["input_ids"]) for each in examples]
    ids = tokenizer.encode(" ".join(text for each in examples for text in each.texts), verbose=False) * LONG_ROWS
    long = [{"text": tokenizer.decode(ids[n * LONG_TOKENS :][: LONG_TOKENS - 8])} for n in range(LONG_ROWS)]
    settings = {
        "padded": {},
        "by_length": {"train_sampling_strategy": "group_by_length"},
        "padding_free": {"padding_free": True, "max_length": None},
        # Four packs a step, of two rows each on average, but none so short that a row is cut.
        "packed": {
            "packing": True,
            "max_length": max(*lengths, 2 * sum(lengths) // len(lengths)),
            "per_device_train_batch_size": BATCH // 2,
        },
    }

    def ours(label: str, data: list[Any], batch: int) -> Cost:
        flags = [f"--model.name={model}", f"--data.batch_size={batch}"]
        return measure(f"glassfit, {label}", data, timed_fit("sft", bf16, *flags))

    def theirs(label: str, data: list[Any], batch: int, **own: Any) -> Cost:
        config = json.dumps({"output_dir": "{out}", "bf16": bf16, "per_device_train_batch_size": batch} | own)
        return measure(f"TRL, {label}", data, [str(SCRIPTS / "benchmarks/trl_sft.py"), model, "{data}", config])

    own, tenth = ours("short rows", short, BATCH), ours("a tenth of them", short[: len(short) // 10], BATCH)
    peers = {name: theirs(f"short rows, {name}", short, BATCH, **settings[name]) for name in arrangements}
    own_long, peer_long = ours("long rows", long, LONG_BATCH), theirs("long rows", long, LONG_BATCH)
    fastest = min(peers, key=lambda name: peers[name].seconds)
    figures = {
        "glassfit_rows_per_second": len(short) / own.seconds,
        "trl_rows_per_second": len(short) / peers[fastest].seconds,
        "memory_ratio": min(each.gigabytes for each in peers.values()) / own.gigabytes,
        "long_ratio": peer_long.seconds / own_long.seconds,
        "long_memory_ratio": peer_long.gigabytes / own_long.gigabytes,
        "time_growth_at_ten_times": own.seconds / tenth.seconds,
        "memory_growth_at_ten_times": own.gigabytes / tenth.gigabytes,
        **describe_rate(own.flops / own.seconds, torch.bfloat16 if bf16 else torch.float32),
        "ratio": peers[fastest].seconds / own.seconds,
    }
    return {"rows": len(short), "bf16": bf16, "trl_best": fastest} | {name: round(x, 2) for name, x in figures.items()}
