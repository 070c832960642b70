"""The base of the data modules that read rows of text: for supervised fine-tuning, reward models and PPO."""

import copy
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

from datamodules.batching import ChatFormat, Layout, Packer, WindowDataModule, WindowLoader
from datamodules.errors import InputError, require_at_least, setting
from datamodules.fingerprints import Fingerprints, digest_of
from datamodules.holdout import HELD_OUT, Holdout
from datamodules.limits import read_limit
from datamodules.probing import ProbeSet
from datamodules.records import Files
from datamodules.row_keys import RowText
from datamodules.sequences import Mapped, Selection
from datamodules.splits import SPLITS, STAGE_SPLITS, Split, SplitVersion
from datamodules.text.batches import pack_prompts
from datamodules.text.cache.corpus import Corpus, read_once
from datamodules.text.cache.keys import cache_key, describe_chat
from datamodules.text.cache.sides import SIDE_COLUMNS, Sides, sides_from_row, sides_to_cells
from datamodules.text.cache.tokens import TokenisedRows, tokenise_once
from datamodules.text.census import Census
from datamodules.text.columns import ColumnFit
from datamodules.text.encoding import Encoder
from datamodules.text.example import Example
from datamodules.text.mixture import Mixture, refuse_displaced_column
from datamodules.text.probes import read_probe_set
from datamodules.text.purposes import read_prompt
from datamodules.text.reading import ExampleFile
from datamodules.text.splitting import TextSplits

Source = Literal[
    "auto", "builtin", "jsonl", "json", "csv", "parquet", "hub",
    "messages", "prompt_completion", "text", "alpaca", "sharegpt",
]  # fmt: skip


class TextDataModule(WindowDataModule):
    """Rows of text from files or a generator, split so that no held-out row was trained on.

    A subclass says how a row is generated, read, tokenised and batched. By default `predict` gets the rows' prompts.
    The splits' rows and tokens stay on disk, in the token cache.

    Args:
        chat: The model's chat format.
        source: With `auto`, a file's suffix tells its kind and a row's keys its format. Name either to insist. Without
            any path, the data is `builtin`, which is synthetic.
        path: A JSON Lines, JSON, CSV or Parquet file; or a hub id or folder, as name, name:split or name:subset:split.
        val_path: The same for validation. Without it, `val_fraction` of `path` is held out.
        test_path: The same for testing.
        probe_path: The same for rows with a `label` to probe for while training.
        columns: Reads any other layout, as in '{prompt: question, completion: answer}'. null leaves a column out.
        mix_paths: Further files to train on beside `path`, as for replay. None of their rows is held out.
        mix_weights: Each one's share of an epoch's rows, such as [0.1]. `path` has the rest, with each row once.
        val_fraction: The fraction of the rows of `path` for validation. Rows with one prompt stay on one side.
        test_fraction: The same for testing.
        seed: Seeds the split, the built-in rows, and which rows are mixed in.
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
        layout: `tree` computes shared prefixes once and pads next to nothing. `flat` gives the same results.
        max_row_tokens: Where a tree continues in a new row. The mask's memory is quadratic in this.
        max_new_tokens: Where to cut a generated reply.
    """

    column_fit: ColumnFit = "required"  # what to do if a file lacks a column that `columns` names
    builtin_description = "synthetic built-in requests"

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
        mix_paths: list[str] | None = None,
        mix_weights: list[float] | None = None,
    ) -> None:
        super().__init__(batch_size, num_workers, split_version, score_trained)
        require_at_least(1, "data", max_length=max_length, max_row_tokens=max_row_tokens, max_new_tokens=max_new_tokens)
        require_at_least(0, "data", builtin_sizes=min(builtin_sizes))
        self.paths: dict[Split, str | None] = {"train": path, "val": val_path, "test": test_path}
        self.synthetic = not any(self.paths.values())
        if source != "auto" and self.synthetic != (source == "builtin"):
            verb = "needs" if self.synthetic else "takes no"
            raise InputError(f"{setting('data.source', source)} {verb} {setting('data.path')}.")
        if columns and self.synthetic:
            raise InputError(
                f"{setting('data.columns')} names the columns of a file. Give the file to {setting('data.path')}."
            )
        if mix_paths and not path:
            raise InputError(f"{setting('data.mix_paths')} adds to the rows of {setting('data.path')}. Give that too.")
        self.mixture = Mixture(mix_paths or [], mix_weights or [])
        self.chat = chat
        self.source = source
        self.columns = columns
        self.fractions = (0 if val_path else val_fraction, 0 if test_path else test_fraction)
        self.seed = seed
        self.builtin_sizes = builtin_sizes
        self.max_length = min(max_length, chat.max_length or max_length)
        self.too_long = too_long
        self.max_new_tokens = max_new_tokens
        self.encoder = Encoder(chat, train_on_prompts, keep_control_tokens)
        self.packer = Packer.for_model(chat.takes_trees, layout, max_row_tokens)
        self.probe_path = probe_path
        self._probe_set: ProbeSet | None = None
        self.encoded: dict[Split, Sequence[Any]] = {}
        self._tokenised: dict[Split, TokenisedRows] = {}
        self.to_predict: list[Example] | None = None  # by default, all of `test_path`, or else all of `path`
        self._prompts: list[Any] = []  # `to_predict`, tokenised

    @abstractmethod
    def collate(self) -> Callable[[list[Any]], Any]:
        """Return the function that makes a batch of tokenised rows. Workers must be able to pickle it."""

    @staticmethod
    def count(row: Any) -> int:
        """Return what a tokenised row adds to the count by which the loss is divided."""
        return 1

    @abstractmethod
    def _generate(self, split: Split, count: int) -> list[Any]:
        """Generate a split's built-in examples."""

    @abstractmethod
    def _row_reader(self) -> Callable[..., Any]:
        """Return the function that makes an example, or a `Skipped`, of a place, a row and the format's name."""

    @abstractmethod
    def _row_texts(self, example: Any) -> list[RowText]:
        """Return the texts by which a held-out example is recognised as one that was trained on."""

    @abstractmethod
    def _encode(self, examples: list[Any], counts: Counter[str]) -> Sequence[Sides | None]:
        """Tokenise examples, with None for one that is left out, and add to the counts for the `Census`.

        The result is cached, under a key that covers `_encoding_settings`.
        """

    @abstractmethod
    def _assemble(self, split: Split, rows: Sequence[Sides]) -> Sequence[Any]:
        """Return a split's cached rows as `collate` takes them, without fetching any yet."""

    @property
    def probing_hint(self) -> str:
        return f"Give {setting('data.probe_path')} a labelled file"

    @cached_property
    def splits(self) -> TextSplits:
        """The three splits, with nothing that was trained on among the held-out rows."""
        splits = TextSplits(self._gather_corpora(), self.history)
        drawn = [split for split in HELD_OUT if self.paths["train"] and not self.paths[split]]
        if drawn and self.split_version == 1:
            splits.draw_by_opening(*self.fractions, self.seed)
        elif drawn:
            splits.holdout.draw(*self.fractions, self.seed)
            splits.holdout.return_to_training([] if self.score_trained else drawn)
        splits.holdout.leave_out_trained(self.splits_with_trained_rows)
        splits.mix_in(self.mixture, self._read_to_mix, self.seed)
        return splits

    @property
    def holdout(self) -> Holdout[Any]:
        return self.splits.holdout

    @property
    def examples(self) -> dict[Split, Sequence[Any]]:
        return self.splits.examples

    @property
    def kept_examples(self) -> dict[Split, Sequence[Any]]:
        """The example of each row in `encoded`."""
        return {split: Selection(self.examples[split], rows.example_indices) for split, rows in self._tokenised.items()}

    @property
    def census(self) -> dict[Split, Census]:
        return {split: Census.of(rows.counts) for split, rows in self._tokenised.items()}

    def describe(self) -> str:
        """Return where the rows come from, in a few words."""
        paths = ", ".join(filter(None, self.paths.values())) or self.builtin_description
        return f"{paths}, mixed with {', '.join(self.mixture.paths)}" if self.mixture.paths else paths

    def mixed_row_counts(self) -> list[int]:
        """Return how many of the training rows in `encoded` each mixed file gave, once those are set up."""
        rows = self._tokenised.get("train")
        return self.splits.count_mixed(rows.example_indices) if rows else []

    def has_split(self, split: Split) -> bool:
        return bool(self.examples[split])

    def digests(self) -> dict[str, str]:
        """Return the SHA-256 of each file read, and of each generated split."""
        if self.mixture.paths and self.fitting:
            return self.files.digests | {"made/mixture": self.splits.mixture_digest}
        if not self.synthetic or self.to_predict:
            return self.files.digests
        generated = {f"builtin/{split}": digest_of(self._generated[split]) for split in SPLITS}
        return generated | self.files.digests

    def training_fingerprints(self) -> Fingerprints:
        return self.splits.training_fingerprints()

    def seen_counts(self) -> dict[Split, int]:
        return self.holdout.seen

    def setup(self, stage: str) -> None:
        """Read and tokenise all that the stage will need, so that a fault in the last test row shows at once."""
        self.fitting |= stage == "fit"
        if stage == "predict":
            self._encode_prompts()
            return
        needed = STAGE_SPLITS[stage]
        splits_with_files = [split for split in HELD_OUT if self.paths[split] and self.split_version > 1]
        for split in splits_with_files if stage == "fit" else [needed]:
            self.holdout.require_unseen(split, "rows")
        self.splits.require_rows(needed)
        for split in SPLITS if stage == "fit" else [needed]:
            if split not in self.encoded and self.examples[split]:
                self._tokenised[split] = self._tokenise(split)
                self.encoded[split] = self._assemble(split, Mapped(sides_from_row, self._tokenised[split].rows))
                if not self.encoded[split]:
                    rows = f"All {len(self.examples[split])} {split} rows"
                    raise InputError(f"{rows} are too long for {self.max_length} tokens. {self._length_advice()}.")
        if stage == "fit":
            self.probe_set()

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

    def validating_on(self, path: str) -> "TextDataModule":
        """Return a copy that validates on all of a file. Nothing of it enters this module's record of what was read."""
        other = copy.copy(self)
        vars(other).pop("splits", None)
        other.mixture = Mixture([], [])
        other.paths = {"train": None, "val": path, "test": None}
        other.synthetic = False
        other.source = "auto"
        other.column_fit = "all_or_none"
        other.score_trained = True
        other.files = Files()
        other.encoded = {}
        other._tokenised = {}
        other.setup("validate")
        return other

    def probe_set(self) -> ProbeSet | None:
        if self.probe_path and not self._probe_set:
            self._probe_set = read_probe_set(self.files, self.probe_path, self.encoder, self.max_length, self.columns)
        return self._probe_set

    def _open(self, path: str, read_row: Callable[..., Any]) -> ExampleFile:
        return ExampleFile(self.files, path, self.source, read_row, self.columns, self.column_fit, every_column=False)

    def _read(self, file: ExampleFile) -> Corpus:
        """Return a file's examples, through the cache."""
        key = cache_key(type(self), file.identity)
        return read_once(key, file, self._row_texts, self.progress(f"Reading {file.name}"))

    def _read_to_mix(self, path: str) -> Corpus:
        """Read a file that may be of another kind and layout than the main one."""
        corpus = self._read(replace(self._open(path, self._row_reader()), source="auto", column_fit="all_or_none"))
        unused = self.files.unused
        refuse_displaced_column(path, set(unused[path]) - set(unused[str(self.paths["train"])]), self.columns or {})
        return corpus

    def _gather_corpora(self) -> dict[Split, Corpus]:
        """Return the generated examples, or those of each split's file."""
        if self.synthetic:
            return self._generated_corpora()
        return {split: self._read(self._open(path, self._row_reader())) for split, path in self.paths.items() if path}

    def _generated_corpora(self) -> dict[Split, Corpus]:
        generated = self._generated.items()
        return {split: Corpus.in_memory(rows, self._row_texts, digest_of(rows)) for split, rows in generated}

    @cached_property
    def _generated(self) -> dict[Split, list[Any]]:
        sizes = zip(SPLITS, self.builtin_sizes, strict=True)
        return {split: self._generate(split, count) for split, count in sizes}

    def _encoding_settings(self) -> tuple[object, ...]:
        """Return all that `_encode` depends on, but for the examples."""
        flags = (self.encoder.train_on_prompts, self.encoder.keep_control_tokens, self.max_length, self.too_long)
        return describe_chat(self.chat), flags, read_limit("GLASSFIT_MAX_ROW_CHARACTERS")

    def _tokenise(self, split: Split) -> TokenisedRows:
        def encode(examples: list[Any], counts: Counter[str]) -> list[dict[str, Any] | None]:
            return [sides_to_cells(sides) if sides else None for sides in self._encode(examples, counts)]

        key = cache_key(type(self), self.splits.digest(split), self._encoding_settings())
        rows = tokenise_once(key, self.examples[split], encode, SIDE_COLUMNS, self.progress(f"Tokenising {split}"))
        if split == "train":
            self.encoder.expect_replies_like(rows.counts)
        return rows

    @property
    def _path_to_predict(self) -> str | None:
        return self.paths["test"] or self.paths["train"] or self.paths["val"]

    def _encode_prompts(self) -> None:
        """Tokenise what `predict` works on: here each prompt, with the number of tokens that its reply may have."""
        if self.to_predict is None:
            path = self._path_to_predict
            self.to_predict = self._open(path, read_prompt).read_all() if path else list(self.examples["test"])
        if not self.to_predict:
            raise InputError(f"There is nothing to predict. Give a prompt, or a file to {setting('data.path')}.")
        self._prompts = []
        for example, ids in zip(self.to_predict, self.encoder.encode_prompts(self.to_predict), strict=True):
            if len(ids) >= self.max_length:
                raise self._too_long_error(example, len(ids) + 1, "shorten it")
            self._prompts.append((ids, self._reply_limit(ids)))

    def _reply_limit(self, prompt: Sequence[int]) -> int:
        """Return `max_new_tokens`, or fewer if the model's context ends sooner."""
        if not self.chat.max_length:
            return self.max_new_tokens
        return min(self.max_new_tokens, self.chat.max_length - len(prompt))

    def _too_long_error(self, example: Example, length: int, other_advice: str) -> InputError:
        fault = f"{example.place}: {length} tokens, and the limit is {self.max_length}"
        return InputError(f"{fault}. {self._length_advice()}, or {other_advice}.")

    def _length_advice(self) -> str:
        if self.max_length == self.chat.max_length:
            return "Use a model with a longer context"
        return f"Raise {setting('data.max_length')}"
