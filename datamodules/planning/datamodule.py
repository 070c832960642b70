"""The data module for Plansformers: plans as text for fine-tuning, and problems as exams."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from typing import Any

from datamodules.batching import ChatFormat, Layout, Packer, WindowLoader
from datamodules.errors import InputError, setting
from datamodules.fingerprints import Fingerprints
from datamodules.holdout import Holdout
from datamodules.planning.curriculum import Curriculum
from datamodules.planning.lessons import Lesson
from datamodules.planning.problem import Problem
from datamodules.planning.situations import Situation, draw_situation, label_situations
from datamodules.planning.text import write_plan, write_prompt
from datamodules.probing import ProbeSet
from datamodules.row_keys import RowText
from datamodules.sft import SFTDataModule
from datamodules.splits import Split, SplitVersion
from datamodules.text.batches import PromptBatch, TextBatch, pack_prompts, pack_texts
from datamodules.text.cache.corpus import Corpus
from datamodules.text.encoding import Encoded
from datamodules.text.example import Example, Passage

PROBED_PROBLEMS = 200
RANKING_ROW_TOKENS = 512


@dataclass
class Exam:
    prompts: PromptBatch
    candidates: TextBatch  # each problem's valid actions, and then its invalid ones
    sizes: list[int]  # how many candidates each problem has


@dataclass
class SeededPrompts(PromptBatch):
    """Prompts whose plans are to be sampled."""

    seeds: list[str]  # one for each prompt


class PlanDataModule(SFTDataModule):
    """The data module for planning: problems as prompts, and their plans as completions.

    Args:
        chat: The model's chat format.
        batch_size: Plans per device and step.
        num_workers: Processes per device that pack batches ahead.
        max_length: The most tokens in a problem with its plan. More is refused.
        max_new_tokens: Where to cut a written plan. By default 512, or 2,048 with State-CoT.
        layout: `tree` puts short plans side by side, and so pads less. `flat` gives the same results.
        max_row_tokens: Where a tree continues in a new row.
        split_version: The rule that splits a folder's problems. A run keeps the one that it began with.
        score_trained: Also score problems that were trained on, to measure what was memorised.
    """

    @property
    def probing_hint(self) -> str:
        return f"Probes need more validation problems. Raise {setting('data.counts')}"

    def __init__(
        self,
        chat: ChatFormat,
        batch_size: int = 16,
        num_workers: int = 0,
        max_length: int = 4096,
        max_new_tokens: int | None = None,
        layout: Layout = "tree",
        max_row_tokens: int = 128,
        split_version: SplitVersion = 2,
        score_trained: bool = False,
        **kwargs: Any,
    ) -> None:
        self.curriculum = Curriculum(**kwargs)
        self._limit = max_new_tokens
        sizes: dict[str, Any] = {"max_length": max_length, "max_new_tokens": max_new_tokens or 1}
        sizes |= {"batch_size": batch_size, "num_workers": num_workers, "max_row_tokens": max_row_tokens}
        super().__init__(
            chat, too_long="refuse", layout=layout, split_version=split_version, score_trained=score_trained, **sizes
        )
        self.curriculum.split_version = split_version
        self.synthetic = self.curriculum.source != "pddl"
        self.files = self.curriculum.files
        self._predicting = False
        self._exams: list[tuple[tuple[list[int], int], list[Encoded]]] = []
        self._seeded_prompts: list[tuple[tuple[list[int], int], str]] = []

    @cached_property
    def _test_holdout(self) -> Holdout[tuple[str, Problem]]:
        """Outside `fit`, all of a folder is tested, but for what the model was trained on."""
        curriculum = self.curriculum
        sets = curriculum.tests if self.fitting or self.synthetic else curriculum.folder_sets
        named = [(name, problem) for name, problems in sets.items() for problem in problems]
        holdout = Holdout.by_texts({"test": named}, lambda test: _problem_texts(test[1]), self.history)
        holdout.leave_out_trained(keep=["test"] if self.score_trained or self._predicting else [])
        return holdout

    @cached_property
    def tests(self) -> list[tuple[str, Problem]]:
        """Each problem, after its set's name: `test` or `ood`."""
        return list(self._test_holdout.splits["test"])

    @property
    def plan_limit(self) -> int:
        """The most tokens in a written plan."""
        return self._limit or (2048 if self.curriculum.state_cot else 512)

    @cached_property
    def situations(self) -> list[Situation]:
        return [draw_situation(problem, self.curriculum) for _, problem in self.tests]

    def describe(self) -> str:
        return self.curriculum.describe()

    def has_split(self, split: Split) -> bool:
        return bool(self.tests) if split == "test" else super().has_split(split)

    def digests(self) -> dict[str, str]:
        generated = {split: rows for split, rows in vars(self).get("_generated", {}).items() if rows}
        texts = {split: "".join(text for row in rows for text in row.texts) for split, rows in generated.items()}
        texts["test"] = "".join(write_prompt(problem) for _, problem in self.tests)
        return self.files.digests | {
            f"made/{split}": sha256(text.encode()).hexdigest() for split, text in texts.items()
        }

    def training_fingerprints(self) -> Fingerprints:
        """Return the fingerprints of the training problems, and of the folder's problems that walks start from.

        A problem that is taught under shifted names counts under its canonical ones too, which a test would give it.
        """
        held_out = [problem for problems in self.curriculum.tests.values() for problem in problems]
        starts = [problem for problem in self.curriculum.fitting_sets["test"] if problem not in held_out]
        taught = self.curriculum.drawn_for_training if self.fitting and self.curriculum.canonical_names else []
        problems = [*starts, *(lesson.problem for lesson in taught)]
        further = Holdout.by_texts({"train": problems}, _problem_texts, self.history)
        return super().training_fingerprints() | further.training_fingerprints()

    def seen_counts(self) -> dict[Split, int]:
        validated = self.holdout.seen if self.encoded else {}
        return validated | {"test": self._test_holdout.seen["test"]}

    def setup(self, stage: str) -> None:
        self.fitting |= stage == "fit"
        self._predicting |= stage == "predict"
        self.max_new_tokens = self.plan_limit
        if stage in ("fit", "validate"):
            if not self.curriculum.counts[stage == "validate"]:
                raise InputError(f"There are no problems to {stage} on. Raise {setting('data.counts')}.")
            super().setup(stage)
        elif not self.tests:
            self._test_holdout.require_unseen("test", "problems")
            raise InputError(f"There are no problems to {stage} on. Raise {setting('data.counts')}.")
        if stage != "validate" and self.tests and not self._prompts:
            self.to_predict = [Passage(problem.name, write_prompt(problem), None) for _, problem in self.tests]
            self._encode_prompts()
        if stage == "test" and not self._exams:
            self._exams = list(zip(self._prompts, map(self._candidates, self.situations), strict=True))

    def train_dataloader(self) -> WindowLoader:
        loader = super().train_dataloader()
        return replace(loader, seed=None) if self.curriculum.sizes_grow else loader

    def test_dataloader(self) -> WindowLoader:
        packer = Packer("tree" if self.chat.takes_trees else "flat", RANKING_ROW_TOKENS)
        return self.loader(self._exams, partial(_pack_exam, self.packer, packer), lambda _: 1)

    def ask_for_samples(self, places: list[int], count: int) -> None:
        """Have the next prediction sample `count` plans for each problem at these places in `tests`."""
        self._seeded_prompts = [
            (self._prompts[place], f"{self.tests[place][1].name}/{number}")
            for place in places
            for number in range(count)
        ]

    def predict_dataloader(self) -> WindowLoader:
        if not self._seeded_prompts:
            return super().predict_dataloader()
        return self.loader(self._seeded_prompts, partial(_pack_seeded, self.packer), lambda _: 1)

    def probe_set(self) -> ProbeSet | None:
        if not self._probe_set:
            problems = [lesson.problem for lesson in self.curriculum.validation[:PROBED_PROBLEMS]]
            self._probe_set = label_situations(
                [draw_situation(problem, self.curriculum) for problem in problems], [], self.chat
            )
        return self._probe_set

    def test_probe_sets(self) -> dict[str, ProbeSet]:
        """Return the probe data of each test set.

        For `test` it is a split of its problems, and `ood` is fitted on all of those.
        """
        pairs = list(zip(self.tests, self.situations, strict=True))
        near, far = (
            [situation for (part_name, _), situation in pairs if part_name == name][:PROBED_PROBLEMS]
            for name in ("test", "ood")
        )
        sets = {"test": label_situations(near, [], self.chat), "ood": far and label_situations(near, far, self.chat)}
        return {name: data for name, data in sets.items() if data}

    @cached_property
    def _generated(self) -> dict[Split, list[Example]]:
        return {"train": self._passages("train") if self.fitting else [], "val": self._passages("val"), "test": []}

    def _gather_corpora(self) -> dict[Split, Corpus]:
        return self._generated_corpora()

    def _row_texts(self, example: Example) -> list[RowText]:
        return [RowText((example.prompt,))]

    def _passages(self, split: Split) -> list[Example]:
        lessons: list[Lesson] = self.curriculum.training if split == "train" else self.curriculum.validation
        cot = self.curriculum.state_cot or False
        return [
            Passage(f"{split} problem {number}", write_prompt(problem), write_plan(problem, plan, cot))
            for number, (problem, plan) in enumerate(lessons, 1)
        ]

    def _candidates(self, situation: Situation) -> list[Encoded]:
        """Tokenise each candidate action with its line's end, and without the end token.

        With none, a stand-in keeps the ranks in step.
        """
        actions = [*situation.valid, *situation.invalid] or [("none",)]
        return self.encoder.encode_continuations(situation.text, [" ".join(action) + "\n" for action in actions])


def _problem_texts(problem: Problem) -> list[RowText]:
    return [RowText((write_prompt(problem),))]


def _pack_seeded(packer: Packer, seeded_prompts: list[Any]) -> SeededPrompts:
    prompts, seeds = zip(*seeded_prompts, strict=True)
    packed = pack_prompts(packer, list(prompts))
    return SeededPrompts(packed.rows, packed.tips, packed.limits, list(seeds))


def _pack_exam(for_prompts: Packer, for_candidates: Packer, exams: list[Any]) -> Exam:
    prompts, candidates = zip(*exams, strict=True)
    texts = pack_texts(for_candidates, [continuation for candidate in candidates for continuation in candidate])
    return Exam(pack_prompts(for_prompts, list(prompts)), texts, list(map(len, candidates)))
