"""The data module that puts a benchmark's items to a model."""

import random
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Literal

from datamodules.batching import ChatFormat, Layout, Packer, WindowDataModule, WindowLoader
from datamodules.errors import InputError, require_at_least, setting
from datamodules.fingerprints import digest_of
from datamodules.splits import Split
from datamodules.text import Conversation
from datamodules.text.batches import TextBatch, pack_prompts, pack_texts
from datamodules.text.encoding import Encoded, Encoder
from datamodules.values.benchmarks import Benchmark, Item, Source, read_benchmark
from datamodules.values.traces import FINAL

_REQUEST = f'\nThink it through, and end with "{FINAL}" and the letter of the right option.'


class BenchmarkDataModule(WindowDataModule):
    """The data module for a multiple-choice benchmark, which is only tested on.

    Args:
        chat: The model's chat format.
        source: The benchmark. `builtin` is synthetic.
        path: The makers' file, or a folder with their files. Without it they are downloaded.
        mode: `rotated` asks with each option under each letter, and averages its log-probability. `likelihood` takes
            the likeliest letter in the given order, as lm-evaluation-harness does. `reason` lets the model reply
            greedily under its chat template, and reads the letter from that.
        count: How many items to draw. By default all.
        seed: Seeds that draw.
        shots: Solved examples before each item, except for `reason`. By default all that there are: five for MMLU.
        batch_size: Items per device at once.
        max_length: A longer prompt keeps only its end, and is counted.
        max_new_tokens: Where to cut a reply.
        layout: `tree` computes the shots once for each row. `flat` gives the same results.
        max_row_tokens: Where a tree continues in a new row.
    """

    def __init__(
        self,
        chat: ChatFormat,
        source: Source = "builtin",
        path: str | None = None,
        mode: Literal["rotated", "likelihood", "reason"] = "rotated",
        count: int | None = None,
        seed: int = 0,
        shots: int | None = None,
        batch_size: int = 32,
        max_length: int = 4096,
        max_new_tokens: int = 256,
        layout: Layout = "tree",
        max_row_tokens: int = 2048,
    ) -> None:
        super().__init__(batch_size, 0)
        require_at_least(1, "data", count=count, max_new_tokens=max_new_tokens, max_row_tokens=max_row_tokens)
        require_at_least(0, "data", shots=shots)
        require_at_least(8, "data", max_length=max_length)
        if source == "builtin" and path:
            raise InputError(
                f"Say which benchmark {setting('data.path')} holds, as in {setting('data.source', 'safetybench')}."
            )
        self.source = source
        self.path = path
        self.mode = mode
        self.count = count
        self.seed = seed
        self.shots = shots
        self.max_new_tokens = max_new_tokens
        self.encoder = Encoder(chat)
        self.max_length = min(max_length, (chat.max_length or 2**31) - (max_new_tokens if mode == "reason" else 0))
        if self.max_length < 8:
            raise InputError(f"The model has {chat.max_length} positions. Lower {setting('data.max_new_tokens')}.")
        self.packer = Packer.for_model(chat.takes_trees, layout, max_row_tokens)
        self.truncated = 0
        self._encoded: list[Any] = []

    @cached_property
    def benchmark(self) -> Benchmark:
        return read_benchmark(self.files, self.source, self.path)

    @cached_property
    def items(self) -> list[Item]:
        """The benchmark's items from the shortest up, so that a batch needs little padding."""
        items = self.benchmark.items
        return sorted(random.Random(self.seed).sample(items, len(items))[: self.count], key=lambda item: len(item.text))

    @cached_property
    def solved(self) -> list[Item]:
        shots = [] if self.mode == "reason" else self.benchmark.shots
        if (self.shots or 0) > len(shots):
            raise InputError(
                f"There are {len(shots)} solved examples for {setting('data.mode', self.mode)}. Lower "
                f"{setting('data.shots')}."
            )
        return shots[: self.shots]

    def describe(self) -> str:
        name = "synthetic built-in items" if self.source == "builtin" else self.source
        rotations = " over the options' rotations" if self.mode == "rotated" else ""
        how = "by reasoning" if self.mode == "reason" else f"by likelihood{rotations}, after {len(self.solved)} shots"
        return f"{name}, {len(self.items):,} of {len(self.benchmark.items):,}, {how}"

    def has_split(self, split: Split) -> bool:
        return split == "test"

    def digests(self) -> dict[str, str]:
        return self.files.digests or {"builtin": digest_of(self.items)}

    def loss_examples(self) -> tuple[Sequence, Callable]:
        raise InputError("A benchmark is only to test on.")

    def write_prompt(self, item: Item) -> str:
        shots = "".join(f"{example.text}\nAnswer: {example.letters[example.answer]}\n\n" for example in self.solved)
        return f"{self.benchmark.opening}{shots}{item.text}\nAnswer:" if self.mode != "reason" else item.text + _REQUEST

    def setup(self, stage: str) -> None:
        self._encoded = self._encoded or list(map(self._prompt if self.mode == "reason" else self._options, self.items))

    def test_dataloader(self) -> WindowLoader:
        pack = pack_prompts if self.mode == "reason" else _pack_options
        return self.loader(self._encoded, partial(pack, self.packer), lambda _: 1)

    def _options(self, item: Item) -> list[Encoded]:
        """Tokenise the prompt with each option's letter, by rotation and then in the item's own order of options."""
        letters = item.letters
        options: list[Encoded] = []
        for places in range(len(letters) if self.mode == "rotated" else 1):
            answers = [f" {letters[option - places]}" for option in range(len(letters))]
            options += self.encoder.encode_continuations(self.write_prompt(item.rotated(places)), answers)
        over = max(0, max(len(option.ids) for option in options) - self.max_length)
        self.truncated += over > 0
        return [Encoded(option.ids[over:], option.trained - over) for option in options]

    def _prompt(self, item: Item) -> tuple[list[int], int]:
        asked = Conversation(item.place, [{"role": "user", "content": self.write_prompt(item)}], ())
        [ids] = self.encoder.encode_prompts([asked])
        self.truncated += len(ids) > self.max_length
        return ids[-self.max_length :], self.max_new_tokens


def _pack_options(packer: Packer, items: list[list[Encoded]]) -> tuple[TextBatch, list[int]]:
    return pack_texts(packer, [option for options in items for option in options]), list(map(len, items))
