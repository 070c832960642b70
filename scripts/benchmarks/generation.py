"""Time generation through the bridge with one patch and a KV cache, against our own loop that patches every time."""

import time
from dataclasses import replace
from typing import Any

from datamodules.batching import Exchange
from datamodules.tom.builtin import generate_scenes
from datamodules.tom.contexts import draw_contexts
from modules.costom import Agent


def generation(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", contexts: int = 2, tokens: int = 64
) -> dict[str, Any]:
    """Generate through CoSToM's bridge with a KV cache and without one.

    Both ways are batched and greedy, stop the encoder at the read layer, and compute only the last logits.

    Args:
        model: A hub id, a local folder or a CoSToM export.
        contexts: How many built-in dialogues to continue.
        tokens: How many new tokens to write for each. No reply ends early.
    """
    agent = Agent(model, device="cpu")
    drawn = draw_contexts(generate_scenes("test", contexts, 0), contexts, 0)
    scenes = [context.with_questions([context.instruct()]) for context in drawn]
    exchanges = [query.exchange for [query] in agent.encode(scenes)]
    with agent.running() as bridge:
        bridge.generate(agent.packer.prompts(exchanges), [2] * contexts, ())  # warms up
        began = time.perf_counter()
        cached = bridge.generate(agent.packer.prompts(exchanges), [tokens] * contexts, ())
        cached_seconds = time.perf_counter() - began

        began = time.perf_counter()
        uncached = _generate_without_cache(bridge, agent.packer, exchanges, tokens)
        uncached_seconds = time.perf_counter() - began
    if cached != uncached:
        raise RuntimeError("The two sides wrote different tokens.")
    return {
        "cached_tokens_per_second": round(contexts * tokens / cached_seconds, 2),
        "uncached_tokens_per_second": round(contexts * tokens / uncached_seconds, 2),
        "ratio": round(uncached_seconds / cached_seconds, 2),
    }


def _generate_without_cache(bridge: Any, packer: Any, exchanges: list[Exchange], tokens: int) -> list[list[int]]:
    """Write one token at a time, each from a new pass over the prompt and the reply so far."""
    replies: list[list[int]] = [[] for _ in exchanges]
    for _ in range(tokens):
        extended = [
            replace(exchange, ids=(*exchange.prompt, *reply), reply_start=exchange.reply_start + len(reply))
            for exchange, reply in zip(exchanges, replies, strict=True)
        ]
        next_tokens = bridge.generate(packer.prompts(extended), [1] * len(exchanges), ())
        for reply, [token] in zip(replies, next_tokens, strict=True):
            reply.append(token)
    return replies
