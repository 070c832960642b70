"""The batches on which a bridge is scored: questions with their controls, and requests to speak."""

from dataclasses import dataclass, field

from datamodules.tom.batches import BridgePacker, Conversation, PromptBatch, Query, Quiz, ReplyBatch


@dataclass
class EvalExample:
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
class SpeechBatch:
    """Requests to speak, packed to generate turns and to score the real ones."""

    queries: list[Query]
    prompts: PromptBatch
    real_turns: ReplyBatch


def pack_exam(
    packer: BridgePacker, examples: list[EvalExample], *, loss: bool, quiz: bool, in_step: bool, both: bool
) -> Exam:
    """Pack conversations for scoring.

    Args:
        packer: Packs the rows.
        examples: The conversations.
        loss: Whether the loss is wanted.
        quiz: Whether the answers are wanted.
        in_step: Give the controls a stand-in where they have no question, so that all ranks run the same passes.
        both: As for `BridgePacker.quiz`.
    """
    conversations = [example.queries for example in examples]
    exam = Exam(answers=packer.answers(conversations) if loss else None)
    if not quiz:
        return exam
    exam.quiz = packer.quiz(conversations, both=both)
    owners = [example for example in examples for _ in example.queries]
    exam.controlled = [place for place, example in enumerate(owners) if example.controlled]
    controlled = [example for example in examples if example.controlled] or (examples[:1] if in_step else [])
    if controlled:
        exam.untrained = packer.quiz([example.queries for example in controlled], both=both)
    if controlled and controlled[0].swapped:
        exam.swapped = packer.quiz([example.swapped for example in controlled], both=both)
    return exam


def pack_speech(packer: BridgePacker, groups: list[list[Query]]) -> SpeechBatch:
    queries = [query for group in groups for query in group]
    exchanges = [query.exchange for query in queries]
    return SpeechBatch(queries, packer.prompts(exchanges), packer.replies(exchanges))
