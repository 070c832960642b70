"""Time steps of `python -m recipes.grpo fit` against those of TRL's GRPOTrainer, each in a process of its own."""

import json
from typing import Any, Literal

import torch

from benchmarks.dpo import PROMPT_TOKENS, REPLY_TOKENS
from benchmarks.inputs import cut_into_pieces, read_instructions
from benchmarks.processes import TRL_PROGRAM, compare_costs, measure, timed_fit
from modules.backbone import ModelSource

BATCH_SIZE = 2
GROUP_SIZE = 8
Sampling = Literal["dynamic", "static", "continuous"]
_TRL_SAMPLING: dict[Sampling, dict[str, Any]] = {
    "dynamic": {},
    "static": {"cache_implementation": "static"},
    "continuous": {"use_transformers_continuous_batching": True},
}


def characters(prompts: list[str], completions: list[str]) -> list[int]:
    """A reward that costs nothing. It seldom ties, so glassfit can leave no group out."""
    return [len(text) for text in completions]


def grpo(
    path: str | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    steps: int = 3,
    bf16: bool | None = None,
    samplings: tuple[Sampling, ...] = ("dynamic", "static"),
) -> dict[str, Any]:
    """Train a rank-16 adapter on a CPU, on two groups of eight a step, with up to 48 tokens after 192 and after 16.

    The prompts are plain text of equal lengths. So TRL pads none, and no two share a system message.

    Args:
        path: A file of instructions, from whose text the prompts are cut. By default that under GLASSFIT_TEST_DATA.
        model: A hub id or a local folder.
        steps: How many to take.
        bf16: Whether both sides train in bf16. By default they do if the CPU has it, since both are then faster.
        samplings: TRL's KV caches, or continuous batching. The fastest sets the time, and the smallest the memory.
    """
    bf16 = torch.cpu._is_avx512_bf16_supported() if bf16 is None else bf16
    examples = read_instructions(path)
    tokenizer = ModelSource(model).chat.tokenizer
    flags = [f"--model.name={model}", f"--model.reward={__name__}:characters", f"--model.group_size={GROUP_SIZE}"]
    ours = timed_fit("grpo", bf16, *flags, f"--data.batch_size={BATCH_SIZE}", f"--data.max_new_tokens={REPLY_TOKENS}")
    settings = {
        "output_dir": "{out}",
        "bf16": bf16,
        "per_device_train_batch_size": BATCH_SIZE * GROUP_SIZE,
        "num_generations": GROUP_SIZE,
        "max_completion_length": REPLY_TOKENS,
        "pad_to_multiple_of": None,
    }
    results: dict[str, Any] = {"bf16": bf16}
    for prefix, prompt_tokens in PROMPT_TOKENS.items():
        rows = [{"prompt": text} for text in cut_into_pieces(examples, tokenizer, [prompt_tokens] * steps * BATCH_SIZE)]
        glassfit = measure(f"glassfit, prompts of {prompt_tokens}", rows, ours)
        peers = {}
        for name in samplings:
            theirs = [TRL_PROGRAM, "grpo", model, "{data}", json.dumps(settings | _TRL_SAMPLING[name])]
            peers[str(name)] = measure(f"TRL, prompts of {prompt_tokens}, {name}", rows, theirs)
        results |= compare_costs(glassfit, peers, prefix)
    return results
