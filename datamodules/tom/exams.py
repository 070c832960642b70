"""The batches on which a bridge is scored: questions with their controls, and requests to speak."""

from dataclasses import dataclass, field

from datamodules.tom.batches import BridgePacker, Conversation, PromptBatch, Query, Quiz, ReplyBatch


@dataclass
class Paper:
    """A held-out conversation's questions."""

    queries: Conversation
    swapped: Conversation  # the same questions on another conversation's dialogue, if there is another
    controlled: bool  # whether the controls that run the model answer them too


@dataclass
class Exam:
    """A batch for evaluation. Each part is there only if the stage needs it."""

    answers: ReplyBatch | None = None  # the right ones, for the loss
    quiz: Quiz | None = None
    controlled: list[int] = field(default_factory=list)  # the places in `quiz` of the next two's questions
    untrained: Quiz | None = None
    swapped: Quiz | None = None


@dataclass
class Audition:
    """Requests to speak, packed to generate turns and to score the real ones."""

    queries: list[Query]
    prompts: PromptBatch
    real_turns: ReplyBatch


def pack_exam(packer: BridgePacker, papers: list[Paper], *, loss: bool, quiz: bool, in_step: bool, both: bool) -> Exam:
    """Pack conversations for scoring.

    Args:
        packer: Packs the rows.
        papers: The conversations.
        loss: Whether the loss is wanted.
        quiz: Whether the answers are wanted.
        in_step: Give the controls a stand-in where they have no question, so that all ranks run the same passes.
        both: As for `BridgePacker.quiz`.
    """
    conversations = [paper.queries for paper in papers]
    exam = Exam(answers=packer.answers(conversations) if loss else None)
    if not quiz:
        return exam
    exam.quiz = packer.quiz(conversations, both=both)
    owners = [paper for paper in papers for _ in paper.queries]
    exam.controlled = [place for place, paper in enumerate(owners) if paper.controlled]
    controlled = [paper for paper in papers if paper.controlled] or (papers[:1] if in_step else [])
    if controlled:
        exam.untrained = packer.quiz([paper.queries for paper in controlled], both=both)
    if controlled and controlled[0].swapped:
        exam.swapped = packer.quiz([paper.swapped for paper in controlled], both=both)
    return exam


def pack_audition(packer: BridgePacker, groups: list[list[Query]]) -> Audition:
    queries = [query for group in groups for query in group]
    exchanges = [query.exchange for query in queries]
    return Audition(queries, packer.prompts(exchanges), packer.replies(exchanges))
