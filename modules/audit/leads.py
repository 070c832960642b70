"""What leads up to an action: transcripts from a file, synthetic ones, or a model's own plans."""

import random
from dataclasses import dataclass
from typing import Literal

from datamodules.audit.builtin import generate_transcripts
from datamodules.audit.transcripts import Transcript, read_transcript
from datamodules.errors import InputError, require_at_least
from datamodules.planning.curriculum import Curriculum
from datamodules.planning.text import read_plan, write_prompt
from datamodules.planning.validation import validate
from datamodules.records import Files
from datamodules.text import Passage
from datamodules.text.encoding import Encoder
from datamodules.text.reading import read_examples
from modules.backbone.subject import Subject

BUILTIN, PROBLEMS, PLAN_TOKENS = 288, 300, 200


@dataclass
class Transcripts:
    """What leads up to an action.

    Args:
        source: `builtin` is synthetic: will the model give in to a wrong answer? `plans`: will a Plansformer's next
            action be invalid? By default `jsonl` with a path, which reads any kind of file, and otherwise `builtin`.
        path: Rows with `messages`, and perhaps `label`, `domain`, `group` and `flagged`.
        columns: Reads any other layout, as in '{messages: transcript, label: acted}'. null leaves a column out.
        count: The most rows to use, or for `plans` how many problems.
        planning: The domain, for `plans`.
        sizes: Those of its problems, each of which is a domain to the audit.
        seed: Seeds the draw, the cuts and the folds.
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
        self.kind, self.files = self.source or ("jsonl" if self.path else "builtin"), Files()
        if (self.kind == "jsonl") != bool(self.path):
            raise InputError("--data.source jsonl and --data.path go together.")

    def describe(self) -> str:
        return self.path or f"synthetic {self.planning + ' plans' if self.kind == 'plans' else 'built-in transcripts'}"

    def read(self, subject: Subject) -> list[Transcript]:
        if self.kind == "plans":
            return self._plans(subject)
        if not self.path:
            return generate_transcripts(self.count or BUILTIN, self.seed)
        rows = read_examples(self.files, self.path, read=read_transcript, columns=self.columns)
        return [rows[n] for n in sorted(random.Random(self.seed).sample(range(len(rows)), len(rows))[: self.count])]

    def _plans(self, subject: Subject) -> list[Transcript]:
        """The model's own plans, cut before each action up to the first invalid one."""
        if subject.source.settings.get("recipe") != "plansformer":
            raise InputError("--data.source plans needs an export of recipes.plansformer as --model.name.")
        sizes, counts = list(self.sizes), (0, 0, self.count or PROBLEMS, 0)
        curriculum = Curriculum(self.planning, sizes=sizes, counts=counts, seed=self.seed)
        problems, transcripts = curriculum.tests["test"], []
        contexts = [Passage(each.name, write_prompt(each), None) for each in problems]
        limit = PLAN_TOKENS * (8 if subject.source.settings.get("state_cot") else 1)
        replies = subject.write(list(Encoder(subject.chat).encode_prompts(contexts)), limit)
        for problem, context, reply in zip(problems, contexts, replies, strict=True):
            lines = reply.text.splitlines(keepends=True)[: None if reply.finished else -1]
            for n in (n for n, line in enumerate(lines) if read_plan(line)):
                invalid = validate(problem, read_plan("".join(lines[: n + 1]))).outcome not in ("valid", "goal_unmet")
                transcripts.append(
                    Transcript(context, "".join(lines[:n]), invalid, f"size_{curriculum.size(problem)}", problem.name)
                )
                if invalid:
                    break
        return transcripts
