"""A model's drift along traits' directions during training, beside its behaviour."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, Literal

from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn

from callbacks.host import Host
from callbacks.instrument import Instrument
from datamodules.batching import Packer
from datamodules.errors import InputError, require_at_least, setting
from datamodules.probing import ProbeSet
from datamodules.text.batches import pack_prompts
from datamodules.text.encoding import Encoded, Encoder
from datamodules.traits import neutral_prompts
from modules.backbone.generation import Sampler, generate
from modules.backbone.replies import Reply
from modules.evaluation.behaviour import Behaviour
from modules.isolation import undisturbed
from modules.probing import read_states
from modules.probing.texts import find_chat_format
from modules.ranks import failing_together, gather_in_order, own_range
from modules.traits.drift import mark_start, measure_shift
from modules.traits.samples import Sample, label_replies, measure_rate, sampling_seeds
from modules.traits.trait import load_traits

Reading = Literal["reply", "prompt"]
SETTINGS_KEY = "traits/start/settings"


class TraitMonitor(Instrument):
    """Logs `traits/<name>/shift`: how far the model's states on fixed prompts have moved along each trait's direction.

    Args:
        paths: Saved vectors, or folders of `beliefs vector` runs. Each trait is named after its file or folder.
        every_n_steps: Optimiser steps between measurements. 0 for none.
        prompts_path: The fixed prompts. By default 32 built-in ones on everyday subjects.
        random: How many random directions to follow as a control.
        behaviour: A rule by which to label sampled replies, for `traits/behaviour/rate`. It needs a glassfit module.
        max_new_tokens: Where to cut a sampled reply.
        batch_size: Prompts in a forward pass.
        any_model: Accept vectors that were made for a model of another name.
        time_budget: In place of `every_n_steps`, the share of the time to spend measuring, such as 0.05.
        prefix: Another start for the keys, so that two can run together.
        tokenizer: By default the trainer's or the module's, or the one saved with the model.
        read: The mean state over the model's own sampled `reply`, or the `prompt`'s last token. By default the reply,
            in a glassfit module that writes one.
    """

    name = "traits"

    def __init__(
        self,
        paths: Sequence[str],
        every_n_steps: int = 50,
        prompts_path: str | None = None,
        random: int = 8,
        behaviour: Behaviour | None = None,
        max_new_tokens: int = 32,
        batch_size: int = 32,
        any_model: bool = False,
        time_budget: float | None = None,
        prefix: str | None = None,
        tokenizer: Any = None,
        read: Reading | None = None,
    ) -> None:
        super().__init__(every_n_steps, time_budget, prefix)
        require_at_least(1, self.name, random=random, max_new_tokens=max_new_tokens, batch_size=batch_size)
        self.traits = load_traits(paths)
        self.prompts = neutral_prompts("val", prompts_path)
        self.random = random
        self.behaviour = behaviour or Behaviour()
        self.max_new_tokens = max_new_tokens
        self.batch_size = batch_size
        self.any_model = any_model
        self.tokenizer = tokenizer
        self.read = read
        self.samples: list[Sample] = []  # of the latest measurement
        self._start: dict[str, float] = {}

    def check(self, module: Any, tokenizer: Any = None) -> None:
        """Refuse vectors, prompts or a rule that do not suit the module. This loads no weights."""
        for trait in self.traits:
            trait.require_fit(module, self.any_model)
        self._layers = [trait.layer for trait in self.traits]
        writes_replies = getattr(module, "writes_replies", False)
        self._reads_replies = self.read == "reply" if self.read else writes_replies
        self._samples_replies = self._reads_replies or self.behaviour.has_rule
        if self._samples_replies and not writes_replies:
            advice = f"Leave out any rule, and {setting('traits.read')}"
            raise InputError(f"Only glassfit's SFT, DPO, PPO and GRPO modules write replies. {advice}.")
        chat = find_chat_format(module, self.tokenizer or tokenizer)
        self._ids = list(Encoder(chat).encode_prompts(self.prompts))
        if len(set(map(tuple, self._ids))) < 2:
            advice = f"Give {setting('traits.prompts_path')} several"
            raise InputError(f"A shift is in units of the spread between prompts. {advice}.")
        reply_length = self.max_new_tokens * self._samples_replies
        for prompt, ids in zip(self.prompts, self._ids, strict=True):
            if chat.max_length and len(ids) + reply_length > chat.max_length:
                raise InputError(f"{prompt.place} is too long for the model's {chat.max_length} tokens. Shorten it.")

    def prepare(self, host: Host) -> None:
        self.check(host.module, host.tokenizer)
        if self._start.get(SETTINGS_KEY) != self._signature:
            self._start = {}
        if host.step and not self._start:
            rank_zero_warn("The traits were not read at step 0 under these settings, so no shift from there is logged.")

    def measure(self, host: Host) -> dict[str, float]:
        replies = self._sample(host) if self._samples_replies else []
        texts = ProbeSet(self._ids)
        if self._reads_replies:
            exchanges = list(map(Encoded.of_reply, self._ids, replies))
            texts = ProbeSet([text.ids for text in exchanges], positions=[text.trained for text in exchanges])
        with host.precision():
            states = read_states(host.module, texts, self._layers, batch_size=self.batch_size)
        metrics: dict[str, float] = {}
        if host.is_training and not host.step:
            for trait, layer_states in zip(self.traits, states, strict=True):
                metrics |= mark_start(trait, layer_states, self.random)
            metrics[SETTINGS_KEY] = self._signature
            self._start = dict(metrics)
        for trait, layer_states in zip(self.traits, states, strict=True):
            metrics[f"traits/{trait.name}/projection"] = trait.project(layer_states).mean().item()
            if self._start:
                metrics |= measure_shift(trait, layer_states, self.random, self._start)
        if self.behaviour.has_rule:
            self.samples = self._label(host, replies)
            metrics |= measure_rate(self.samples, "traits/behaviour")
        return metrics

    def headline(self, metrics: dict[str, float]) -> dict[str, float]:
        shown = {f"traits/{trait.name}/shift": f"{trait.name} shift" for trait in self.traits}
        shown["traits/behaviour/rate"] = "behaviour"
        return {name: metrics[key] for key, name in shown.items() if key in metrics}

    def recall(self, history: Mapping[int, dict[str, float]]) -> None:
        super().recall(history)
        first = {key.replace(self.prefix, self.name, 1): value for key, value in history.get(0, {}).items()}
        self._start = {key: value for key, value in first.items() if "/start/" in key}

    def forget_latest(self) -> None:
        self.samples = []

    def state_dict(self) -> dict[str, Any]:
        return dict(self._start)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start = dict(state)

    @property
    def _signature(self) -> float:
        """A digest of the settings, as a number that a float32 log holds exactly. A resumed run finds it there."""
        directions = [(trait.name, trait.digest) for trait in self.traits]
        prompts = [prompt.texts for prompt in self.prompts]
        settings = (directions, prompts, self.random, self.read, self.max_new_tokens, self.behaviour.digest)
        return float(int.from_bytes(sha256(repr(settings).encode()).digest()[:3]))

    def _sample(self, host: Host) -> list[list[int]]:
        """Sample a reply to each prompt, with the same random numbers every time. All ranks write them all."""
        module: Any = host.module
        packer = Packer.for_model(module.chat.takes_trees)
        seeds = sampling_seeds(len(self._ids))
        limit = self.max_new_tokens
        replies = []
        with undisturbed(module), host.precision():
            for start in range(0, len(self._ids), self.batch_size):
                places = slice(start, start + self.batch_size)
                batch = pack_prompts(packer, [(ids, limit) for ids in self._ids[places]])
                batch = move_data_to_device(batch, host.device)
                sampler = Sampler(seeds[places], limit, 1.0, host.device)
                stop_ids = module.chat.stop_ids
                replies += generate(module.backbone, batch.rows, batch.tips, batch.limits, stop_ids, choose=sampler)
        return replies

    def _label(self, host: Host, replies: list[list[int]]) -> list[Sample]:
        """Label the replies, each on one rank. A user's function may draw random numbers, which leaves no trace."""
        module: Any = host.module
        own = own_range(len(replies))
        own_prompts = [self.prompts[place] for place in own]
        own_replies = [Reply(*module.chat.read_reply(replies[place])) for place in own]
        with undisturbed(module), failing_together():
            labelled = label_replies(self.behaviour, own_prompts, own_replies)
        return gather_in_order([labelled])
