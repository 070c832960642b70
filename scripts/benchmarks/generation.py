"""Writing through the bridge with one patch and a KV cache, against patching anew for each token."""

import time
from dataclasses import replace
from typing import Any

from datamodules.tom.builtin import generate_scenes
from datamodules.tom.contexts import draw_contexts
from modules.costom import Agent


def generation(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", contexts: int = 2, tokens: int = 64
) -> dict[str, Any]:
    """Both sides are batched and greedy, stop the encoder at the read layer, and compute only the last logits.

    Args:
        model: The model, or a CoSToM export.
        contexts: How many built-in ones.
        tokens: New ones for each. No reply ends early.
    """
    agent = Agent(model, device="cpu")
    drawn = draw_contexts(generate_scenes("test", contexts, 0), contexts, 0)
    asked = [query.exchange for [query] in agent.encode([each.with_questions([each.instruct()]) for each in drawn])]
    with agent.running() as bridge:
        bridge.generate(agent.packer.prompts(asked), [2] * contexts, ())  # warms up
        began = time.perf_counter()
        cached = bridge.generate(agent.packer.prompts(asked), [tokens] * contexts, ())
        middle, plain = time.perf_counter(), [list[int]() for _ in asked]
        for _ in range(tokens):
            longer = [
                replace(x, ids=(*x.prompt, *new), reply_start=x.reply_start + len(new))
                for x, new in zip(asked, plain, strict=True)
            ]
            for new, [token] in zip(
                plain, bridge.generate(agent.packer.prompts(longer), [1] * contexts, ()), strict=True
            ):
                new.append(token)
        end = time.perf_counter()
    if cached != plain:
        raise RuntimeError("The two sides wrote different tokens.")
    rates = {"cached": contexts * tokens / (middle - began), "uncached": contexts * tokens / (end - middle)}
    return {f"{name}_tokens_per_second": round(rate, 2) for name, rate in rates.items()} | {
        "ratio": round(rates["cached"] / rates["uncached"], 2)
    }
