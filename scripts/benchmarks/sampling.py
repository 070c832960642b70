"""Time sampling, as PPO and GRPO do it, against each of transformers' own ways."""

import math
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, Literal

import torch
from transformers import AutoModelForCausalLM, CompileConfig, ContinuousBatchingConfig, GenerationConfig

from benchmarks.inputs import cut_into_pieces, read_instructions
from datamodules.batching import Packer
from datamodules.grpo.datamodule import SAMPLING_ROW_TOKENS
from datamodules.text.batches import pack_prompts
from modules.backbone import Backbone, ModelSource, Sampler, generate

Way = Literal["dynamic", "static", "compiled", "continuous"]
Sample = Callable[[list[list[int]], int], list[list[int]]]  # gives each prompt a reply of so many tokens
REPLIES = 32
TIMED_ROUNDS = 3
PAGE_TOKENS = 32
GROUP_SIZES = {"distinct": 1, "groups": 8}


def sampling(
    path: str | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt_tokens: int = 64,
    reply_tokens: int = 48,
    bf16: bool | None = None,
    ways: tuple[Way, ...] = ("dynamic", "static"),
) -> dict[str, Any]:
    """Sample 32 replies on a CPU, from the whole distribution: to 32 different prompts, and to 4 in groups of 8.

    Prompts have equal lengths and no reply ends early, so transformers pads nothing. The ways take turns, so that a
    busy spell slows them all. A rate is the median of three rounds, after one that takes any compilation.

    Args:
        path: A file of instructions, from whose text the prompts are cut. By default that under GLASSFIT_TEST_DATA.
        model: A hub id or a local folder.
        prompt_tokens: The length of each prompt.
        reply_tokens: The length of each reply.
        bf16: Whether both sides compute in bf16. By default they do if the CPU has it.
        ways: Of transformers. `compiled` is the static cache under `torch.compile`, which needs a C++ compiler. It and
            `continuous` batching have been the slowest on a CPU.
    """
    bf16 = torch.cpu._is_avx512_bf16_supported() if bf16 is None else bf16
    dtype = torch.bfloat16 if bf16 else torch.float32
    source = ModelSource(model)
    tokenizer = source.chat.tokenizer
    texts = cut_into_pieces(read_instructions(path), tokenizer, [prompt_tokens + 8] * REPLIES)
    prompts = [tokenizer.encode(text)[:prompt_tokens] for text in texts]
    samplers: dict[str, Sample] = {"glassfit": partial(_sample_by_glassfit, Backbone.of(source, dtype), source)}
    for way in ways:
        samplers[way] = partial(_sample_by_transformers, AutoModelForCausalLM.from_pretrained(model, dtype=dtype), way)

    results: dict[str, Any] = {"bf16": bf16}
    for case, group_size in GROUP_SIZES.items():
        asked = [prompt for prompt in prompts[: REPLIES // group_size] for _ in range(group_size)]
        rounds = [
            {name: _tokens_per_second(sample, asked, reply_tokens) for name, sample in samplers.items()}
            for _ in range(1 + TIMED_ROUNDS)
        ]
        rates = {name: median(round_rates[name] for round_rates in rounds[1:]) for name in samplers}
        print(f"{case}: " + ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items()), "tokens/s", flush=True)
        fastest = max(ways, key=rates.__getitem__)
        results |= {f"{case}_peer_best": fastest, f"{case}_ratio": round(rates["glassfit"] / rates[fastest], 2)}
    return results | {"ratio": results["distinct_ratio"]}


def _tokens_per_second(sample: Sample, prompts: list[list[int]], length: int) -> float:
    began = time.perf_counter()
    replies = sample(prompts, length)
    seconds = time.perf_counter() - began
    if list(map(len, replies)) != [length] * len(prompts):
        raise RuntimeError("A reply ended early.")
    return len(prompts) * length / seconds


def _sample_by_glassfit(backbone: Backbone, source: ModelSource, prompts: list[list[int]], length: int) -> Any:
    packer = Packer.for_model(source.chat.takes_trees, "tree", SAMPLING_ROW_TOKENS)
    batch = pack_prompts(packer, [(prompt, length) for prompt in prompts])
    sampler = Sampler(list(map(str, range(len(prompts)))), length, 1.0, batch.tips.device)
    return generate(backbone, batch.rows, batch.tips, batch.limits, (), choose=sampler)


def _sample_by_transformers(model: Any, way: Way, prompts: list[list[int]], length: int) -> Any:
    never = model.config.vocab_size  # as an end token
    config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=length, eos_token_id=never, pad_token_id=0)
    if way == "continuous":
        pages = 2 * len(prompts) * math.ceil((len(prompts[0]) + length) / PAGE_TOKENS)  # not most of the memory
        cache = ContinuousBatchingConfig(page_size=PAGE_TOKENS, num_blocks=pages, max_batch_tokens=512)
        outputs = model.generate_batch(prompts, config, continuous_batching_config=cache, progress_bar=False)
        return [output.generated_tokens for output in outputs.values()]
    if way != "dynamic":
        config.cache_implementation = "static"
    if way == "compiled":
        config.compile_config = CompileConfig(mode="default")
        config.compile_config._compile_all_devices = True  # otherwise it compiles only on a GPU
    ids = torch.tensor(prompts)
    return model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=config)[:, -length:].tolist()
