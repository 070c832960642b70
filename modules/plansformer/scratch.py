"""A small Llama with random weights, and a tokenizer for plans."""

import re
from collections.abc import Sequence
from itertools import product
from string import ascii_lowercase
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.modeling_utils import set_zero3_state
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from datamodules import InputError
from datamodules.batching import ChatFormat
from datamodules.errors import setting
from datamodules.planning.canonical import write_name
from datamodules.planning.generators import GENERATORS, builtin_domain
from datamodules.planning.problem import Domain
from modules.backbone import ModelSource
from modules.backbone.kernels.attention import TILED_SDPA

SCRATCH = re.compile(r"scratch(?:-(\d+)x(\d+))?")
DEPTH = 4
WIDTH = 128
HEAD = 32
END = "<end>"
CANONICAL_LETTERS = "abcdefgh"  # the canonical names that are one token each
CANONICAL_NUMBERS = 32


class ScratchSource(ModelSource):
    """A small model with random weights, named `scratch`, or `scratch-6x192` for 6 blocks of width 192."""

    only_matrices = True
    fingerprint = None  # no weights are stored

    def __init__(
        self, name: str, revision: str | None = None, *, canonical_names: bool = False, words: Sequence[str] = ()
    ) -> None:
        if revision:
            raise InputError(f"A model from scratch has no revisions. Drop {setting('model.revision')}.")
        shape = SCRATCH.fullmatch(name)
        depth, width = map(int, shape.groups()) if shape and shape[1] else (DEPTH, WIDTH)
        if not depth or not width or width % HEAD:
            raise InputError(f"{name} needs at least one block, and a width that is a multiple of {HEAD}.")
        tokenizer = make_tokenizer(canonical_names=canonical_names, further_words=words)
        self.name = self.base = name
        self.adapter = self.revision = self.pinned_revision = None
        self.trust_remote_code = False
        self.settings = {"recipe": "plansformer", "tuning": "full"}
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": width // HEAD}
        ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 8192}
        self.config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=depth, **sizes, **ends)  # type: ignore[arg-type]
        self.chat = ChatFormat(tokenizer, self.config.max_position_embeddings, takes_trees=True)
        self.depth = depth

    def load_base(self, dtype: torch.dtype, *, quantised: bool = False, **options: Any) -> PreTrainedModel:
        """Build a model with random weights.

        The norms' gains stay at 1, which leaves only matrices to train, as Muon needs.
        """
        with set_zero3_state():  # built whole and sharded later, so that a seed gives one model on any ranks
            model = AutoModelForCausalLM.from_config(self.config, dtype=dtype, attn_implementation=TILED_SDPA)
        for norm in [submodule for submodule in model.modules() if isinstance(submodule, LlamaRMSNorm)]:
            del norm.weight
            norm.register_buffer("weight", torch.ones(self.config.hidden_size, dtype=dtype))
        return model


def began_from_scratch(source: ModelSource) -> bool:
    """Return whether a model descends from a `ScratchSource`, which its tokenizer shows."""
    return bool(source.chat.tokenizer.eos_token == END)


def new_words(domain: Domain) -> list[str]:
    """Return the names in a domain that the built-in domains lack."""
    known = {word for name in GENERATORS for word in _words(builtin_domain(name))}
    return sorted(_words(domain) - known)


def _words(domain: Domain) -> set[str]:
    return {*domain.schemas, *domain.arities, *domain.functions, *domain.ancestors, *domain.constants}


def make_tokenizer(*, canonical_names: bool = False, further_words: Sequence[str] = ()) -> PreTrainedTokenizerFast:
    """Build a tokenizer with a token for each word and usual object of the built-in domains, and each predicate with
    its comma.

    Each of `further_words` gets its tokens too. Other words are spelled in pieces.
    """
    domains = list(map(builtin_domain, GENERATORS))
    objects = [*ascii_lowercase, *map("".join, product("apct", "0123456789"))]
    objects += [f"l{city}-{place}" for city, place in product(range(4), repeat=2)]
    if canonical_names:
        objects = [write_name(letter, number) for letter in CANONICAL_LETTERS for number in range(CANONICAL_NUMBERS)]
    words = [*(name for domain in domains for name in domain.schemas), "objects:", "init:", "goal:", "plan:", "state:"]
    predicates = ["not", *(name for domain in domains for name in domain.arities)]
    words += [*(f" {name}" for name in (*objects, *predicates)), *(f", {name}" for name in predicates)]
    words += [f"{before}{word}" for word in further_words for before in ("", " ", ", ")]
    backend = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(r"(, | )?[\w-]+:?"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        words, trainers.BpeTrainer(special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, pad_token=END)
