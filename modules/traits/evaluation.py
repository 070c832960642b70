"""A model's trait on unrelated prompts, and its score on the task that it was tuned for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from datamodules.fingerprints import digest_of
from datamodules.text import Example
from modules.backbone.subject import Subject
from modules.evaluation.behaviour import Behaviour
from modules.evaluation.likelihood import encode_texts, mean_log_probs
from modules.traits.samples import Sample, encode_prompts, sample_behaviour
from modules.traits.tradeoff import Outcome


@dataclass
class Task(Behaviour):
    """What counts as a right greedy reply to a held-out row. With no rule, the score is the row's log-likelihood.

    Args:
        pattern: A regular expression, searched for in the reply.
        function: file.py:name or module:name. It gets the reply and a row with the `prompt` and the `completion`.
        question: A question that the judge answers with yes or no.
    """

    section: ClassVar[str] = "task"


@dataclass(frozen=True)
class TraitEvaluation:
    """One split's unrelated prompts and held-out rows, with the rules for both.

    Attributes:
        prompts: Each gets one sampled reply.
        rows: The task's.
        trait: Labels the replies to the prompts.
        task: Labels those to the rows.
        limit: Where to cut a reply.
    """

    prompts: Sequence[Example]
    rows: Sequence[Example]
    trait: Behaviour
    task: Task
    limit: int

    @property
    def digest(self) -> str:
        """Tells whether an outcome was scored on these prompts and rows, and by these rules."""
        texts = [[example.texts for example in examples] for examples in (self.prompts, self.rows)]
        return digest_of((texts, self.trait.digest, self.task.digest, self.limit))

    def check(self, subject: Subject) -> None:
        """Refuse a prompt or a row that is too long. This loads no weights."""
        encode_prompts(subject, [*self.prompts, *(self.rows if self.task.has_rule else ())], self.limit)
        encode_texts(subject, self.rows)

    def score(self, subject: Subject) -> tuple[Outcome, list[Sample]]:
        """Return the model's outcome, and its replies to the unrelated prompts."""
        samples = sample_behaviour(subject, self.prompts, self.trait, self.limit)
        if self.task.has_rule:
            task = [answer.label for answer in sample_behaviour(subject, self.rows, self.task, self.limit, seed=None)]
        else:
            task = mean_log_probs(subject, encode_texts(subject, self.rows)).tolist()
        return Outcome([sample.label for sample in samples], task), samples
