"""What scores a reply: our reward model, a Hugging Face classifier, or a Python function."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import find_adapter_config_file

from datamodules import InputError
from datamodules.batching import ChatFormat, Packer
from datamodules.ppo import Prompt
from datamodules.reward.batches import encode_to_score, pack_to_score, up_to_reading
from datamodules.text import Conversation, Example
from datamodules.text.encoding import Encoder
from modules.backbone import Backbone
from modules.backbone.head import exact_scores
from modules.backbone.kernels.attention import use_tiled_attention
from modules.backbone.loading import load_whole, loading
from modules.backbone.masks import TREE_ARCHITECTURES
from modules.backbone.source import EXPORT_FILE
from modules.importing import absolute, calling, import_function
from modules.reward import RewardModel

Sees = Literal["reply", "exchange"]


class Reward(ABC):
    """Each rank holds a whole one, outside the module that trains. Making it loads no weights."""

    def load(self, device: torch.device, dtype: torch.dtype) -> None:  # noqa: B027 (a function has none)
        """Load any weights."""

    def __call__(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[float]:
        rewards = self.score(prompts, answers)
        for prompt, answer, reward in zip(prompts, answers, rewards, strict=True):
            if not math.isfinite(reward):
                raise InputError(f"The reward is {reward} for the reply {answer[:80]!r} to {prompt.example.place}.")
        return rewards

    @abstractmethod
    def score(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[float]: ...


def name_reward(reward: str | Callable) -> str:
    """What finds it again from any working folder."""
    if callable(reward):
        return f"{getattr(reward, '__module__', '')}:{getattr(reward, '__qualname__', type(reward).__name__)}"
    return absolute(reward)


def open_reward(reward: str | Callable, label: str | None, sees: Sees | None, trust_remote_code: bool) -> Reward:
    folder = Path(str(reward)).expanduser()
    function = callable(reward) or (":" in str(reward) and not folder.exists())
    if folder.suffix == ".py":
        raise InputError(f"Name the function too, as in --model.reward {reward}:score.")
    if (folder / "export").is_dir() and not (folder / "config.json").exists():
        raise InputError(f"{reward} is a run folder. Pass {folder / 'export'} to --model.reward.")
    name = str(folder) if folder.exists() else str(reward)
    if not (function or (folder / EXPORT_FILE).is_file()):
        with loading(name, "--model.reward"):
            is_adapter = find_adapter_config_file(name) is not None
        if not is_adapter:
            return Classifier(name, label, sees, trust_remote_code)
        if label or sees:
            raise InputError(
                f"{name} is an adapter, and --model.reward_label and --model.reward_sees need a whole classifier. "
                "Drop them, or merge it with PEFT's merge_and_unload and name the result."
            )
    if label or sees:
        raise InputError("--model.reward_label and --model.reward_sees are only for a Hugging Face classifier.")
    return Function(reward) if function else Export(str(reward), trust_remote_code)


class Function(Reward):
    """`function(prompts, completions)`, given two lists of text. Other arguments get the data's columns by name."""

    def __init__(self, function: str | Callable) -> None:
        self.function = function if callable(function) else import_function(function, "--model.reward")
        self.name = getattr(self.function, "__name__", "function")
        self.parameters = list(inspect.signature(self.function).parameters.values())[2:]

    def score(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[float]:
        rows = [each.columns for each in prompts]
        names = {key for row in rows for key in row} - {"prompts", "completions"}
        if not any(each.kind == each.VAR_KEYWORD for each in self.parameters):
            names &= {each.name for each in self.parameters}
        columns = {name: [row.get(name) for row in rows] for name in names}
        requests = [_request(each.example) for each in prompts]
        with calling(f"The reward {self.name}"):
            rewards = self.function(requests, list(answers), **columns)
        try:
            return [float(reward) for reward, _ in zip(rewards, answers, strict=True)]
        except (TypeError, ValueError) as error:
            found = f"for {len(answers)} replies it returned {repr(rewards)[:80]}"
            raise InputError(f"The reward {self.name} must return a number for each reply, but {found}.") from error


class Export(Reward):
    """An export of `recipes.reward`, which reads each exchange as in training, or a classifier's adapter."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        self.model = RewardModel(name=name, trust_remote_code=trust_remote_code)
        if not self.model.source.is_reward_model:
            raise InputError(f"{name} is no reward model. Pass an export of recipes.reward to --model.reward.")

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        if not hasattr(self.model, "backbone"):
            self.model.load_backbone(dtype)
        self.model.to(device).eval()

    def score(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[float]:
        chat = self.model.chat
        texts = encode_to_score(Encoder(chat, sampled_replies=True), _exchanges(prompts, answers))
        batch = pack_to_score(Packer.for_model(chat.takes_trees), [[_keep_end(ids, chat.max_length)] for ids in texts])
        return self.model(move_data_to_device(batch, self.model.device))[:, 0].tolist()


class Classifier(Reward):
    """The logit of a classifier with one output, and otherwise the log-odds of a label."""

    def __init__(self, name: str, label: str | None, sees: Sees | None, trust_remote_code: bool) -> None:
        self.name, self.trust_remote_code = name, trust_remote_code
        with loading(name, "--model.reward"):
            self.config = config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
            if not any("SequenceClassification" in each for each in config.architectures or ()):
                raise InputError(f"{name} is no sequence classifier. Name one, or a function as file.py:name.")
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        labels = [str(config.id2label[n]).lower() for n in range(config.num_labels)]
        if (label and label.lower() not in labels) or (not label and len(labels) > 2):
            raise InputError(f"Say which of {name}'s labels to reward, with --model.reward_label: {', '.join(labels)}.")
        self.label = labels.index(label.lower()) if label else len(labels) - 1
        self.sees = sees or ("exchange" if len(labels) == 1 else "reply")
        self.max_length = min(self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", 2**31))
        self.model: Any = None

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        with loading(self.name, "--model.reward"):
            self.model = self.model or load_whole(
                AutoModelForSequenceClassification, self.name, dtype=dtype, trust_remote_code=self.trust_remote_code
            )
        self.model.to(device)
        use_tiled_attention(self.model)

    def score(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[float]:
        rows, pad_id = self._encode(prompts, answers), getattr(self.config, "pad_token_id", None)
        with exact_scores(self.model, self.config.num_labels):
            if self.config.model_type in TREE_ARCHITECTURES and not self.trust_remote_code:
                logits = self._on_a_tree([row["input_ids"] or [pad_id or 0] for row in rows], pad_id)
            else:
                batches = [[row] for row in rows] if pad_id is None else [rows]
                logits = torch.cat([self.model(**self._pad(batch, pad_id or 0)).logits.float() for batch in batches])
        own = logits[:, self.label]
        if logits.shape[1] > 1 and self.config.problem_type in (None, "single_label_classification"):
            own = own - logits[:, torch.arange(logits.shape[1]) != self.label].logsumexp(1)
        return own.tolist()

    def _on_a_tree(self, texts: list[list[int]], pad_id: int | None) -> torch.Tensor:
        """A causal model reads one token, so shared beginnings run once, and nothing is padded."""
        batch = pack_to_score(
            Packer.for_model(takes_trees=True), [[up_to_reading(np.array(ids), pad_id)] for ids in texts]
        )
        batch = move_data_to_device(batch, self.model.device)
        return self.model.score(Backbone(self.model, None).eval().final_states(batch.rows, batch.ends[:, 0])).float()

    def _encode(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[dict[str, list[int]]]:
        if self.sees == "exchange" and self.tokenizer.chat_template:
            encoded = Encoder(ChatFormat(self.tokenizer), sampled_replies=True).encode(_exchanges(prompts, answers))
            return [{"input_ids": _keep_end(each.ids.tolist(), self.max_length)} for each in encoded]
        pairs = [(_request(each.example), answer) for each, answer in zip(prompts, answers, strict=True)]
        texts, options = pairs if self.sees == "exchange" else list(answers), {"split_special_tokens": True}
        found = self.tokenizer(texts, verbose=False, **options)
        if max(map(len, found["input_ids"])) > self.max_length:
            _warn_of_cut(self.max_length)
            self.tokenizer.truncation_side = "left"
            found = self.tokenizer(texts, truncation=True, max_length=self.max_length, **options)
        return [{key: found[key][n] for key in found} for n in range(len(texts))]

    def _pad(self, rows: list[dict[str, list[int]]], pad_id: int) -> dict[str, torch.Tensor]:
        """With the model's own padding, which its tokenizer may lack. An empty text becomes one such token."""
        rows = [row | {"attention_mask": [1] * max(1, len(row["input_ids"]))} for row in rows]
        width, fill = max(len(row["attention_mask"]) for row in rows), {"input_ids": pad_id}
        padded = {key: [row[key] + [fill.get(key, 0)] * (width - len(row[key])) for row in rows] for key in rows[0]}
        return {key: torch.tensor(own, device=self.model.device) for key, own in padded.items()}


def _exchanges(prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Example]:
    return [each.example.with_reply(answer) for each, answer in zip(prompts, answers, strict=True)]


def _request(example: Example) -> str:
    return example.asked[-1]["content"] if isinstance(example, Conversation) else example.opening


def _keep_end(ids: Any, limit: int | None) -> Any:
    if limit and len(ids) > limit:
        _warn_of_cut(limit)
        return ids[-limit:]
    return ids


def _warn_of_cut(limit: int) -> None:
    rank_zero_warn(f"Some texts are over the reward model's {limit} tokens. It reads only their ends.")
