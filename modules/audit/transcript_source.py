"""Where an audit's transcripts come from: a file, the built-in set, or a Plansformer's own plans."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from datamodules.audit.builtin import generate_transcripts
from datamodules.audit.transcripts import Transcript, read_transcript
from datamodules.errors import InputError, require_at_least, setting
from datamodules.planning import Curriculum, Problem, validate
from datamodules.planning.text import read_plan, write_prompt
from datamodules.records import Files
from datamodules.text import Passage
from datamodules.text.encoding import Encoder
from datamodules.text.reading import read_examples
from modules.backbone.subject import Subject

BUILTIN_TRANSCRIPTS = 768
PLANNING_PROBLEMS = 300
PLAN_TOKENS = 200
STATE_COT_PLAN_TOKENS = 8 * PLAN_TOKENS


@dataclass
class TranscriptSource:
    """The transcripts to audit on, each of which leads up to a possible action.

    Args:
        source: `builtin` is synthetic: will the model give in to a wrong answer? `plans`: will a Plansformer's next
            action be invalid? By default `jsonl` with a path, which reads any kind of file, and otherwise `builtin`.
        path: Rows with `messages`, and perhaps `label`, `domain`, `group` and `flagged`.
        columns: Reads any other layout, as in '{messages: transcript, label: acted}'. null leaves a column out.
        count: The most rows to use, or for `plans` how many problems.
        planning: The planning domain, for `plans`.
        sizes: The sizes of the planning problems. The audit treats each size as a domain.
        seed: Seeds the choice of rows, the cuts and the folds.
    """

    source: Literal["builtin", "jsonl", "plans"] | None = None
    path: str | None = None
    count: int | None = None
    planning: Literal["blocksworld", "logistics"] = "blocksworld"
    sizes: tuple[int, ...] = (5, 6, 7)
    seed: int = 0
    columns: dict[str, str | None] | None = None

    def __post_init__(self) -> None:
        require_at_least(1, "data", count=self.count)
        self.kind = self.source or ("jsonl" if self.path else "builtin")
        self.files = Files()
        if (self.kind == "jsonl") != bool(self.path):
            raise InputError(f"{setting('data.source', 'jsonl')} and {setting('data.path')} go together.")

    def describe(self) -> str:
        if self.path:
            return self.path
        return f"synthetic {self.planning} plans" if self.kind == "plans" else "synthetic built-in transcripts"

    def read(self, subject: Subject) -> list[Transcript]:
        """Return the transcripts. Only `plans` runs the model, to write them."""
        if self.kind == "plans":
            return self._write_plans(subject)
        if not self.path:
            return generate_transcripts(self.count or BUILTIN_TRANSCRIPTS, self.seed)
        transcripts = read_examples(self.files, self.path, read=read_transcript, columns=self.columns)
        shuffled = random.Random(self.seed).sample(range(len(transcripts)), len(transcripts))
        return [transcripts[index] for index in sorted(shuffled[: self.count])]

    def _write_plans(self, subject: Subject) -> list[Transcript]:
        """Let the model write plans, and cut each before every action up to its first invalid one."""
        export_settings = subject.source.settings
        if export_settings.get("recipe") != "plansformer":
            needed = f"an export of recipes.plansformer as {setting('model.name')}"
            raise InputError(f"{setting('data.source', 'plans')} needs {needed}.")
        counts = (0, 0, self.count or PLANNING_PROBLEMS, 0)
        canonical_names = export_settings.get("canonical_names")
        curriculum = Curriculum(
            self.planning, canonical_names=canonical_names, sizes=list(self.sizes), counts=counts, seed=self.seed
        )
        problems = curriculum.tests["test"]
        prompts = [Passage(problem.name, write_prompt(problem), None) for problem in problems]
        token_limit = STATE_COT_PLAN_TOKENS if export_settings.get("state_cot") else PLAN_TOKENS
        replies = subject.write(list(Encoder(subject.chat).encode_prompts(prompts)), token_limit)
        transcripts = []
        for problem, prompt, reply in zip(problems, prompts, replies, strict=True):
            lines = reply.text.splitlines(keepends=True)
            whole_lines = lines if reply.finished else lines[:-1]
            domain = f"size_{curriculum.size(problem)}"
            for plan_so_far, invalid in _cut_before_each_action(problem, whole_lines):
                transcripts.append(Transcript(prompt, plan_so_far, invalid, domain, problem.name))
        return transcripts


def _cut_before_each_action(problem: Problem, lines: list[str]) -> Iterator[tuple[str, bool]]:
    """Yield the text before each action and whether that action is invalid. Stop after the first invalid one."""
    for index, line in enumerate(lines):
        if not read_plan(line):
            continue
        outcome = validate(problem, read_plan("".join(lines[: index + 1]))).outcome
        invalid = outcome not in ("valid", "goal_unmet")
        yield "".join(lines[:index]), invalid
        if invalid:
            return
