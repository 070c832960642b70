"""A model as the reward: an export of the reward recipe, or a Hugging Face sequence classifier."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from datamodules import InputError
from datamodules.batching import ChatFormat, Packer
from datamodules.errors import setting
from datamodules.ppo import Prompt
from datamodules.reward.batches import encode_to_score, pack_to_score, strip_trailing_padding
from datamodules.text import Example
from datamodules.text.encoding import Encoder
from modules.backbone import Backbone
from modules.backbone.head import exact_scores
from modules.backbone.kernels.attention import use_tiled_attention
from modules.backbone.loading import load_whole, loading
from modules.backbone.masks import TREE_ARCHITECTURES
from modules.reward import RewardModel
from modules.rl.reward import Reward, request_text

Sees = Literal["reply", "exchange"]


class ExportedReward(Reward):
    """An export of `recipes.reward`, which reads each exchange as in training, or a classifier's adapter."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        self.model = RewardModel(name=name, trust_remote_code=trust_remote_code)
        if not self.model.source.is_reward_model:
            raise InputError(
                f"{name} is no reward model. Pass an export of recipes.reward to {setting('model.reward')}."
            )

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        if not hasattr(self.model, "backbone"):
            self.model.load_backbone(dtype)
        self.model.to(device).eval()

    def score(self, prompts: Sequence[Prompt], answers: Sequence[str], reply_ids: Sequence[list[int]]) -> list[float]:
        chat = self.model.chat
        texts = encode_to_score(Encoder(chat, sampled_replies=True), _exchanges(prompts, answers))
        batch = pack_to_score(Packer.for_model(chat.takes_trees), [[_keep_end(ids, chat.max_length)] for ids in texts])
        return self.model(move_data_to_device(batch, self.model.device))[:, 0].tolist()


class ClassifierReward(Reward):
    """The logit of a classifier with one output, and otherwise the log-odds of a label."""

    def __init__(self, name: str, label: str | None, sees: Sees | None, trust_remote_code: bool) -> None:
        self.name = name
        self.trust_remote_code = trust_remote_code
        with loading(name, setting("model.reward")):
            self.config = config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
            if not any("SequenceClassification" in architecture for architecture in config.architectures or ()):
                raise InputError(f"{name} is no sequence classifier. Name one, or a function as file.py:name.")
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        labels = [str(config.id2label[index]).lower() for index in range(config.num_labels)]
        if (label and label.lower() not in labels) or (not label and len(labels) > 2):
            raise InputError(
                f"Say which of {name}'s labels to reward, with {setting('model.reward_label')}: {', '.join(labels)}."
            )
        self.label = labels.index(label.lower()) if label else len(labels) - 1
        self.sees = sees or ("exchange" if len(labels) == 1 else "reply")
        self.max_length = min(self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", 2**31))
        self.model: Any = None

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        with loading(self.name, setting("model.reward")):
            self.model = self.model or load_whole(
                AutoModelForSequenceClassification, self.name, dtype=dtype, trust_remote_code=self.trust_remote_code
            )
        self.model.to(device)
        use_tiled_attention(self.model)

    def score(self, prompts: Sequence[Prompt], answers: Sequence[str], reply_ids: Sequence[list[int]]) -> list[float]:
        rows = self._encode(prompts, answers)
        pad_id = getattr(self.config, "pad_token_id", None)
        with exact_scores(self.model, self.config.num_labels):
            if self.config.model_type in TREE_ARCHITECTURES and not self.trust_remote_code:
                logits = self._on_a_tree([row["input_ids"] or [pad_id or 0] for row in rows], pad_id)
            else:
                batches = [[row] for row in rows] if pad_id is None else [rows]
                logits = torch.cat([self.model(**self._pad(batch, pad_id or 0)).logits.float() for batch in batches])
        scores = logits[:, self.label]
        if logits.shape[1] > 1 and self.config.problem_type in (None, "single_label_classification"):
            scores = scores - logits[:, torch.arange(logits.shape[1]) != self.label].logsumexp(1)
        return scores.tolist()

    def _on_a_tree(self, texts: list[list[int]], pad_id: int | None) -> torch.Tensor:
        """Return a causal classifier's logits from a prefix tree, in which shared beginnings run once and nothing is
        padded.
        """
        batch = pack_to_score(
            Packer.for_model(takes_trees=True), [[strip_trailing_padding(np.array(ids), pad_id)] for ids in texts]
        )
        batch = move_data_to_device(batch, self.model.device)
        return self.model.score(Backbone(self.model, None).eval().final_states(batch.rows, batch.ends[:, 0])).float()

    def _encode(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[dict[str, list[int]]]:
        if self.sees == "exchange" and self.tokenizer.chat_template:
            encoded = Encoder(ChatFormat(self.tokenizer), sampled_replies=True).encode(_exchanges(prompts, answers))
            return [{"input_ids": _keep_end(row.ids.tolist(), self.max_length)} for row in encoded]
        pairs = [(request_text(prompt.example), answer) for prompt, answer in zip(prompts, answers, strict=True)]
        texts = pairs if self.sees == "exchange" else list(answers)
        options = {"split_special_tokens": True}
        tokenised = self.tokenizer(texts, verbose=False, **options)
        if max(map(len, tokenised["input_ids"])) > self.max_length:
            _warn_of_cut(self.max_length)
            self.tokenizer.truncation_side = "left"
            tokenised = self.tokenizer(texts, truncation=True, max_length=self.max_length, **options)
        return [{key: tokenised[key][index] for key in tokenised} for index in range(len(texts))]

    def _pad(self, rows: list[dict[str, list[int]]], pad_id: int) -> dict[str, torch.Tensor]:
        """Pad rows with the model's padding token, which its tokenizer may lack.

        An empty text becomes one such token.
        """
        rows = [row | {"attention_mask": [1] * max(1, len(row["input_ids"]))} for row in rows]
        width = max(len(row["attention_mask"]) for row in rows)
        fill = {"input_ids": pad_id}
        padded = {key: [row[key] + [fill.get(key, 0)] * (width - len(row[key])) for row in rows] for key in rows[0]}
        return {key: torch.tensor(values, device=self.model.device) for key, values in padded.items()}


def _exchanges(prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Example]:
    return [prompt.example.with_reply(answer) for prompt, answer in zip(prompts, answers, strict=True)]


def _keep_end(ids: Any, limit: int | None) -> Any:
    if limit and len(ids) > limit:
        _warn_of_cut(limit)
        return ids[-limit:]
    return ids


def _warn_of_cut(limit: int) -> None:
    rank_zero_warn(f"Some texts are over the reward model's {limit} tokens. It reads only their ends.")
