"""Time steps of `python -m recipes.dpo fit` against those of TRL's DPOTrainer, each in a process of its own."""

import json
from typing import Any

import torch

from benchmarks.inputs import cut_into_pieces, read_instructions
from benchmarks.processes import TRL_PROGRAM, compare_costs, measure, timed_fit
from modules.backbone import ModelSource

BATCH_SIZE = 4
REPLY_TOKENS = 48
PROMPT_TOKENS = {"short_": 16, "": 4 * REPLY_TOKENS}  # by the prefix of their results


def dpo(
    path: str | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    steps: int = 6,
    bf16: bool | None = None,
) -> dict[str, Any]:
    """Train a rank-16 adapter on a CPU, on four pairs a step, with replies of 48 tokens to prompts of 192 and of 16.

    The pairs are plain text of equal lengths. So TRL pads nothing, and no two pairs share a system message.

    Args:
        path: A file of instructions, from whose text the pairs are cut. By default that under GLASSFIT_TEST_DATA.
        model: A hub id or a local folder.
        steps: How many to take.
        bf16: Whether both sides train in bf16. By default they do if the CPU has it, since both are then faster.
    """
    bf16 = torch.cpu._is_avx512_bf16_supported() if bf16 is None else bf16
    examples = read_instructions(path)
    tokenizer = ModelSource(model).chat.tokenizer
    ours = timed_fit("dpo", bf16, f"--model.name={model}", f"--data.batch_size={BATCH_SIZE}")
    settings = {"output_dir": "{out}", "bf16": bf16, "per_device_train_batch_size": BATCH_SIZE}
    theirs = [TRL_PROGRAM, "dpo", model, "{data}", json.dumps(settings | {"pad_to_multiple_of": None})]
    results: dict[str, Any] = {"bf16": bf16}
    for prefix, prompt_tokens in PROMPT_TOKENS.items():
        pieces = cut_into_pieces(examples, tokenizer, [prompt_tokens, REPLY_TOKENS, REPLY_TOKENS] * steps * BATCH_SIZE)
        sides = zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True)
        rows = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in sides]
        glassfit = measure(f"glassfit, prompts of {prompt_tokens}", rows, ours)
        trl = measure(f"TRL, prompts of {prompt_tokens}", rows, theirs)
        results |= compare_costs(glassfit, {"unpadded": trl}, prefix)
    return results
