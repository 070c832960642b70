"""Which templates serve what, and the texts that probes and steering make of them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal

from datamodules.batching import ChatFormat
from datamodules.beliefs.builtin import generate_templates
from datamodules.beliefs.templates import Task, Template, read_bigtom
from datamodules.errors import InputError, require_at_least, setting
from datamodules.fingerprints import digest_of
from datamodules.probing import ProbeSet
from datamodules.records import Files

Variation = Literal["original", "random", "misleading", "time", "initial_belief"]
BUILTIN = 80
LEAST = 5
VALIDATION_SHARE = 0.4
RANDOM_TOKENS = 10


@dataclass(frozen=True)
class Asked:
    """A question on a story, with its right answer first among the options."""

    place: str
    prompt: str
    options: tuple[str, str]  # as continuations: the right one, and the wrong one


@dataclass
class Stories:
    """The first half of the templates is to test steering on. The second is to probe, and to find vectors in.

    Args:
        source: `builtin` is synthetic.
        path: BigToM's bigtom.csv or its folder. Without it, that is downloaded.
        split: Probes keep each template on one side. `row` is the published protocol, which leaks.
        count: How many templates of each half to use. By default all.
        seed: Seeds the built-in stories, the splits and the variations.
    """

    source: Literal["builtin", "bigtom"] = "builtin"
    path: str | None = None
    split: Literal["template", "row"] = "template"
    count: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least(LEAST, "data", count=self.count)
        if self.source == "builtin" and self.path:
            raise InputError(f"The built-in stories read no file. Pass {setting('data.source', 'bigtom')}.")
        self.files = Files()

    @cached_property
    def halves(self) -> tuple[list[Template], list[Template]]:
        if self.source == "bigtom":
            templates = read_bigtom(self.files, self.path)
        else:
            templates = generate_templates(2 * self.count if self.count else BUILTIN, self.seed)
            self.files.digests["builtin"] = digest_of(templates)
        if (half := len(templates) // 2) < LEAST:
            raise InputError(f"{self.path} has {len(templates)} templates, and at least {2 * LEAST} are needed.")
        return templates[:half][: self.count], templates[half:][: self.count]

    @property
    def for_steering(self) -> tuple[list[Template], list[Template], list[Template]]:
        """The templates to find vectors in, to choose settings on, and to test on."""
        test, rest = self.halves
        cut = len(rest) - round(VALIDATION_SHARE * len(rest))
        return rest[:cut], rest[cut:], test

    def training_rows(self) -> list[dict[str, str]]:
        """Return rows for SFT: the belief questions of the first half, which no probe sees, with their answers."""
        rows = []
        for template, aware in product(self.halves[0], (True, False)):
            story, question, right, _ = template.condition("forward_belief", aware)
            rows.append({"prompt": f"Story: {story}\nQuestion: {question}\nAnswer:", "completion": f" {right}"})
        return rows

    def describe(self) -> str:
        return "BigToM" if self.source == "bigtom" else "synthetic built-in stories"

    def probe_set(self, chat: ChatFormat, variation: Variation = "original") -> ProbeSet:
        """Return four rows for each template: the agent is aware or not, and the statement gives the new state or the
        old.
        """
        templates = self.halves[1]
        rng = random.Random(self.seed)
        rows = []
        for (template_index, template), aware in product(enumerate(templates), (True, False)):
            story = template.condition("forward_belief", aware, variation == "initial_belief").story
            for new, statement in zip((True, False), template.statements, strict=True):
                stranger = rng.choice(
                    templates[
                        rng.choice([other for other in range(len(templates)) if other != template_index])
                    ].statements
                )
                noise = chat.decode(rng.choices(range(len(chat.tokenizer)), k=RANDOM_TOKENS))
                varied = {
                    "random": f"{noise} {statement}",
                    "misleading": f"{statement}\nBelief: {stranger}",
                    "time": f"In the end, {statement[:1].lower()}{statement[1:]}",
                }
                rows.append(
                    (
                        f"Story: {story}\nBelief: {varied.get(variation, statement)}",
                        statement,
                        template_index,
                        new,
                        new == aware,
                    )
                )
        texts, statements, groups, true, believed = zip(*rows, strict=True)
        return ProbeSet(
            [encoding.ids for encoding in chat.tokenize(list(map(chat.escape, texts)), add_special_tokens=True)],
            {"protagonist": believed, "oracle": true},
            groups=groups if self.split == "template" else None,
            texts=statements,
        )


def ask(templates: Sequence[Template], tasks: Sequence[Task]) -> list[Asked]:
    """Return the questions by template, task, belief (true, then false) and order.

    An order lists the options alike for both beliefs.
    """
    questions = []
    for template, task, aware, first in product(templates, tasks, (True, False), (True, False)):
        story, question, right, wrong = template.condition(task, aware)
        letters = "ab" if aware == first else "ba"
        options = f" {letters[0]}) {right}", f" {letters[1]}) {wrong}"
        listed = "\n".join(sorted(map(str.strip, options)))
        prompt = f"Story: {story}\nQuestion: {question}\nChoose one of the following:\n{listed}\nAnswer:"
        questions.append(Asked(template.place, prompt, options))
    return questions
