"""The data module for supervised fine-tuning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from typing import Any, Literal

from datamodules.batching import ChatFormat, Layout, Packer, WindowDataModule, WindowLoader
from datamodules.errors import InputError, require_at_least
from datamodules.holdout import HELD_OUT, Holdout
from datamodules.overlap import RowText
from datamodules.probing import ProbeSet
from datamodules.sft.builtin import generate_examples
from datamodules.splits import SPLITS, STAGE_SPLITS, Split, SplitVersion, divide, draw_sides
from datamodules.text.batches import pack_prompts, pack_texts
from datamodules.text.encoding import Encoder
from datamodules.text.example import Example
from datamodules.text.probes import read_probe_set
from datamodules.text.purposes import read_prompt, read_to_learn
from datamodules.text.reading import read_examples
from datamodules.text.row_text import read_row_text

Source = Literal[
    "auto", "builtin", "jsonl", "json", "csv", "parquet", "hub",
    "messages", "prompt_completion", "text", "alpaca", "sharegpt",
]  # fmt: skip


@dataclass
class Census:
    """What became of a split's rows."""

    rows: int = 0  # kept, whole or truncated
    tokens: int = 0
    trained_tokens: int = 0
    truncated: int = 0
    dropped: int = 0
    empty_replies: int = 0
    control_names: int = 0  # rows that hold the name of a control token

    def add(self, example: Example, tokens: int, chat: ChatFormat) -> None:
        self.rows += 1
        self.tokens += tokens
        self.control_names += any(map(chat.control_names.search, example.texts))


class SFTDataModule(WindowDataModule):
    """Conversations or text, with a loss on the replies.

    Args:
        chat: The model's chat format.
        source: With `auto`, a file's suffix tells its kind and a row's keys its format. Name either to insist. Without
            any path, the data is `builtin`, which is synthetic.
        path: A JSON Lines, JSON, CSV or Parquet file; or a hub id or folder, as name, name:split or name:subset:split.
        val_path: Likewise, for validation. Without it, `val_fraction` of `path` is held out.
        test_path: Likewise, for testing.
        probe_path: Likewise, rows with a `label` to probe for while training.
        columns: Reads any other layout, as in '{prompt: question, completion: answer}'. null leaves a column out.
        val_fraction: The share of the rows of `path` for validation. Rows with one prompt stay on one side.
        test_fraction: Likewise for testing.
        seed: Seeds the split and the built-in rows.
        split_version: The rule that draws the split. A run keeps the one that it began with.
        score_trained: Also score held-out rows that were trained on, to measure what was memorised.
        builtin_sizes: How many training, validation and test rows to generate.
        batch_size: Rows per device and step.
        num_workers: Processes per device that pack batches ahead.
        train_on_prompts: Put the loss on every token, not only on completions and the assistant's turns.
        keep_control_tokens: Take a name such as <|im_end|> in the data for that token, as text already in a chat
            format needs. By default it is spelled out.
        max_length: The most tokens in a row.
        too_long: `truncate` keeps a longer row's start, and drops it if that has nothing to learn. All are counted.
        layout: `tree` computes shared prefixes once and pads next to nothing. `flat` gives the same numbers.
        max_row_tokens: Where a tree continues in a new row. The mask's memory is quadratic in this.
        max_new_tokens: Where to cut a generated reply.
    """

    probing_hint = "Give --data.probe_path a labelled file"
    unused_note = ""  # follows the names of the columns that are not used

    def __init__(
        self,
        chat: ChatFormat,
        source: Source = "auto",
        path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        probe_path: str | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.0,
        seed: int = 0,
        builtin_sizes: tuple[int, int, int] = (256, 32, 32),
        batch_size: int = 8,
        num_workers: int = 0,
        train_on_prompts: bool = False,
        keep_control_tokens: bool = False,
        max_length: int = 2048,
        too_long: Literal["truncate", "drop", "refuse"] = "truncate",
        layout: Layout = "tree",
        max_row_tokens: int = 4096,
        max_new_tokens: int = 64,
        columns: dict[str, str | None] | None = None,
        split_version: SplitVersion = 2,
        score_trained: bool = False,
    ) -> None:
        super().__init__(batch_size, num_workers, split_version, score_trained)
        require_at_least(1, "data", max_length=max_length, max_row_tokens=max_row_tokens, max_new_tokens=max_new_tokens)
        require_at_least(0, "data", builtin_sizes=min(builtin_sizes))
        self.paths: dict[Split, str | None] = {"train": path, "val": val_path, "test": test_path}
        self.synthetic = not any(self.paths.values())
        if source != "auto" and self.synthetic != (source == "builtin"):
            raise InputError(f"--data.source {source} {'needs' if self.synthetic else 'takes no'} --data.path.")
        if columns and self.synthetic:
            raise InputError("--data.columns names the columns of a file. Give the file to --data.path.")
        self.columns = columns
        self.fractions = (0 if val_path else val_fraction, 0 if test_path else test_fraction)
        self.chat, self.source, self.seed, self.builtin_sizes = chat, source, seed, builtin_sizes
        self.max_length = min(max_length, chat.max_length or max_length)
        self.too_long, self.max_new_tokens = too_long, max_new_tokens
        self.encoder = Encoder(chat, train_on_prompts, keep_control_tokens)
        self.packer = Packer.for_model(chat.takes_trees, layout, max_row_tokens)
        self.probe_path = probe_path
        self._probe_set: ProbeSet | None = None
        self.encoded: dict[Split, list[Any]] = {}
        self.census: dict[Split, Census] = {}
        self.to_predict: list[Example] | None = None  # by default, all of `test_path`, or else all of `path`
        self._prompts: list[Any] = []

    @cached_property
    def holdout(self) -> Holdout[Any]:
        """The three splits, with nothing that was trained on among the held-out rows."""
        examples = self._gather_examples()
        drawn_splits = [split for split in HELD_OUT if self.paths["train"] and not self.paths[split]]
        if drawn_splits and self.split_version == 1:
            examples = self._split_by_opening(examples)
        holdout = Holdout(examples, self._row_texts, self.history)
        if drawn_splits and self.split_version > 1:
            holdout.draw(*self.fractions, self.seed)
            holdout.return_to_training([] if self.score_trained else drawn_splits)
        holdout.leave_out_trained(self.splits_with_trained_rows)
        return holdout

    @property
    def examples(self) -> dict[Split, list[Any]]:
        return self.holdout.splits

    def describe(self) -> str:
        return ", ".join(filter(None, self.paths.values())) or "synthetic built-in requests"

    def has_split(self, split: Split) -> bool:
        return bool(self.examples[split])

    def digests(self) -> dict[str, str]:
        if self.synthetic and not self.to_predict:
            made = {f"builtin/{split}": sha256(repr(self._generated[split]).encode()).hexdigest() for split in SPLITS}
            return made | self.files.digests
        return self.files.digests

    def training_fingerprints(self) -> frozenset[int]:
        return self.holdout.training_fingerprints()

    def seen_counts(self) -> dict[Split, int]:
        return self.holdout.seen

    def setup(self, stage: str) -> None:
        """Read and tokenise all that the stage will need, so that a fault in the last test row shows at once."""
        self.fitting |= stage == "fit"
        if stage == "predict":
            return self._encode_prompts()
        needed = STAGE_SPLITS[stage]
        own_files = [split for split in HELD_OUT if self.paths[split] and self.split_version > 1]
        for split in own_files if stage == "fit" else [needed]:
            self.holdout.require_unseen(split, "rows")
        if not self.examples[needed]:
            sizes = ", ".join(f"{len(self.examples[split])} {split}" for split in SPLITS)
            flags = "path, or lower --data.val" if needed == "train" else f"{needed}_path, or raise --data.{needed}"
            raise InputError(f"There are no {needed} rows ({sizes}). Give some to --data.{flags}_fraction.")
        for split in SPLITS if stage == "fit" else [needed]:
            if split not in self.encoded and self.examples[split]:
                self.encoded[split], self.census[split] = self._encode(split)
                if not self.encoded[split]:
                    rows = f"All {len(self.examples[split])} {split} rows"
                    raise InputError(f"{rows} are too long for {self.max_length} tokens. {self._mend}.")
        if stage == "fit":
            self.probe_set()

    def collate(self) -> Callable[[list[Any]], Any]:
        return partial(pack_texts, self.packer)

    @staticmethod
    def count(row: Any) -> int:
        return len(row.trained)

    def train_dataloader(self) -> WindowLoader:
        return self.training_loader(self.encoded["train"], self.collate(), self.count)

    def val_dataloader(self) -> WindowLoader:
        return self.loader(self.encoded.get("val", []), self.collate(), self.count)

    def test_dataloader(self) -> WindowLoader:
        return self.loader(self.encoded["test"], self.collate(), self.count)

    def predict_dataloader(self) -> WindowLoader:
        return self.loader(self._prompts, partial(pack_prompts, self.packer), lambda _: 1)

    def loss_examples(self) -> tuple[Sequence, Callable]:
        return self.encoded.get("val") or self.encoded["train"], self.collate()

    def probe_set(self) -> ProbeSet | None:
        if self.probe_path and not self._probe_set:
            self._probe_set = read_probe_set(self.files, self.probe_path, self.encoder, self.max_length, self.columns)
        return self._probe_set

    def pick_samples(self, count: int) -> list[Example]:
        """The first held-out rows that have a prompt and room for a reply."""
        held_out = [each for each in (self.examples["test"] or self.examples["val"])[: 10 * count] if each.prompt]
        prompts = zip(held_out, self.encoder.encode_prompts(held_out), strict=True)
        return [each for each, ids in prompts if len(ids) < self.max_length][:count]

    def _generate(self, split: Split, count: int) -> list[Any]:
        return generate_examples(split, count, self.seed)

    def _read(self, path: str | None) -> list[Any]:
        return self._read_rows(path, read_to_learn)

    def _read_rows(self, path: str | None, read_row: Callable[..., Any]) -> list[Any]:
        if not path:
            return []
        return read_examples(self.files, path, self.source, read_row, self.columns, unused_note=self.unused_note)

    def _row_texts(self, example: Any) -> list[RowText]:
        return [read_row_text(example)]

    def _gather_examples(self) -> dict[Split, list[Any]]:
        """The generated examples, or those of each split's file."""
        if self.synthetic:
            return self._generated
        return {split: self._read(path) for split, path in self.paths.items()}

    @cached_property
    def _generated(self) -> dict[Split, list[Any]]:
        sizes = zip(SPLITS, self.builtin_sizes, strict=True)
        return {split: self._generate(split, count) for split, count in sizes}

    def _split_by_opening(self, examples: dict[Split, list[Any]]) -> dict[Split, list[Any]]:
        """Version 1 of the split: shares of the groups of rows that open with the same turns."""
        pool = examples["train"]
        known = {example.openings[-1] for example in pool}

        def group(example: Any) -> str:
            return next(filter(known.__contains__, example.openings))

        drawn = divide(pool, group, draw_sides(map(group, pool), *self.fractions, self.seed))
        return drawn | {split: examples[split] for split in HELD_OUT if examples[split]}

    def _encode(self, split: Split) -> tuple[list[Any], Census]:
        kept, census, examples = [], Census(), self.examples[split]
        if split == "train":
            self.encoder.expect_replies_like(examples)
        for example, whole in zip(examples, self.encoder.encode(examples), strict=True):
            if not len(whole.trained):
                raise InputError(f"{example.place}: there is no token to learn.")
            too_long, row = len(whole.ids) > self.max_length, whole.cut(self.max_length)
            if too_long and self.too_long == "refuse":
                raise self._over_limit(example, len(whole.ids), "pass --data.too_long truncate or drop")
            if not len(row.trained) or (too_long and self.too_long == "drop"):
                census.dropped += 1
                continue
            kept.append(row)
            census.add(example, len(row.ids), self.chat)
            census.trained_tokens += len(row.trained)
            census.truncated += too_long
            census.empty_replies += example.has_empty_reply
        return kept, census

    def _encode_prompts(self) -> None:
        if self.to_predict is None:
            path = self.paths["test"] or self.paths["train"] or self.paths["val"]
            self.to_predict = self._read_rows(path, read_prompt) or self.examples["test"]
        if not self.to_predict:
            raise InputError("There is nothing to predict. Pass --prompt, or a file to --data.path.")
        self._prompts = []
        for example, ids in zip(self.to_predict, self.encoder.encode_prompts(self.to_predict), strict=True):
            if len(ids) >= self.max_length:
                raise self._over_limit(example, len(ids) + 1, "shorten it")
            self._prompts.append((ids, self._room_after(ids)))

    def _room_after(self, prompt: Sequence[int]) -> int:
        return min(self.max_new_tokens, (self.chat.max_length or len(prompt) + self.max_new_tokens) - len(prompt))

    def _over_limit(self, example: Example, length: int, mend: str) -> InputError:
        return InputError(
            f"{example.place}: {length} tokens, and the limit is {self.max_length}. {self._mend}, or {mend}."
        )

    @property
    def _mend(self) -> str:
        return (
            "Use a model with a longer context"
            if self.max_length == self.chat.max_length
            else "Raise --data.max_length"
        )
