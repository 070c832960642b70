"""The subcommands in which a bridge, or a baseline, speaks."""

from dataclasses import replace
from statistics import fmean
from typing import Annotated, Any

from datamodules import InputError
from datamodules.tom import ToMDataModule
from datamodules.tom.contexts import Context, draw_contexts
from datamodules.tom.offers import offer_fits, parrot
from datamodules.tom.questions import offer_choices, usual_questions
from datamodules.tom.scene import NAMES, Scene, Task, distinct_scenes, split_turn
from datamodules.tom.typed import describe_dialogue
from modules.costom.agent import Agent, Utterance
from modules.costom.scoring import score_answers
from modules.costom.tracing import MAX_CHOICES
from recipes.runtime.arguments import flatten
from recipes.runtime.flags import refuse_unused_in_stage
from recipes.runtime.functions import FlagsOf
from recipes.runtime.origin import recall_history
from recipes.runtime.report import Findings, Table
from recipes.runtime.report.held_out import count_seen, describe_seen
from recipes.runtime.report.sections import SHOWN_REPLIES, shorten
from recipes.runtime.runs import Run
from recipes.runtime.stages import Flags, as_flags, check_flags
from recipes.runtime.terminal import progress, say

_FOR_TRAINING = ("batch_size", "num_workers", "max_rounds", "swap_names")
_FOR_SCORING = ("control_conversations", "speech_contexts")
_FOR_BATCHES = ("layout", "max_length", "max_row_tokens", "max_new_tokens")
Model = Annotated[Any, FlagsOf(Agent)]
Dialogues = Annotated[Any, FlagsOf(ToMDataModule, _FOR_TRAINING + _FOR_SCORING + _FOR_BATCHES)]


def open_dialogues(agent: Agent, data: Any) -> ToMDataModule:
    """Return the dialogues that the flags name, with none that the agent was trained on among the held-out ones."""
    dialogues = ToMDataModule(agent.chat, **data)
    dialogues.history = recall_history(agent.source)
    return dialogues


def describe_dialogues(dialogues: ToMDataModule) -> str:
    """Name the data's source for a report's first line."""
    return "synthetic built-in dialogues" if dialogues.source == "builtin" else dialogues.source


def fitting_flags(run: Run, model: Any, data: Any, fit: Flags, *stage_flags: Flags) -> list[Flags]:
    """Return the flags of a stage that trains on the model and the splits that its study scores, with no monitor and no
    test.
    """
    shared = {f"model.{key}": model[key] for key in ("name", "trust_remote_code")} | dict(flatten({"data": dict(data)}))
    shared |= {"model.revision": model.revision} if model.revision else {}
    given = dict(flatten(fit))
    if taken := sorted(
        given.keys() & {*shared, "preset", "config", "model.revision", "model.read_layer", "model.write_layer"}
    ):
        raise InputError(f"--fit.{taken[0]} would train on one thing and score another. Pass --{taken[0]}.")
    quiet = {"curvature.every_n_steps": 0, "probes.every_n_steps": 0, "trainer.limit_test_batches": 0}
    quiet |= {} if any(key.startswith("checkpoint.") for key in given) else {"trainer.limit_val_batches": 0}
    flags = [shared, quiet, given, *stage_flags]
    refuse_unused_in_stage(check_flags("--fit", "costom", "fit", as_flags(*flags)), run.typed_flags, "fit.")
    return flags


def generate(
    run: Run,
    model: Model,
    data: Dialogues,
    dialogue: str | None = None,
    speaker: str | None = None,
    task: Task | None = None,
    count: int = 16,
    questions: bool = False,
) -> None:
    """Write the next utterance, for one dialogue or for contexts drawn from the test split.

    Args:
        dialogue: Turns under any names, one to a line or in a row, as in "Ana: I need rope. Bo: What for?"
        speaker: The name of who speaks next in that. By default whoever did not speak last.
        task: By default `persuade` for PersuasiveToM and the built-in persuasions, and otherwise `negotiate`.
        count: How many contexts to draw, 1:2:1 from early, middle and late turns.
        questions: Also answer the data's questions on each context's conversation, among choices. With twins, that
            includes which next turn fits the partner.
    """
    agent = Agent(**model)
    dialogues = open_dialogues(agent, data)
    if count < 1 or (dialogue is None and speaker) or (dialogue is not None and questions):
        raise InputError("--count must be at least 1. --speaker goes with --dialogue, and --questions without it.")
    if dialogue is None:
        dialogues.holdout.require_unseen("test", "conversations")
        contexts = draw_contexts(dialogues.scenes["test"], count, dialogues.seed)
        agent.questions = agent.questions or usual_questions(dialogues.scenes["train"])
    else:
        contexts = [Context.after(dialogue, speaker)]
    contexts = [replace(context, task=task or context.task) for context in contexts]
    origin = "--dialogue" if dialogue else describe_dialogues(dialogues)
    details = describe_dialogue(contexts[0].turns) if dialogue else describe_seen(dialogues, "test")
    lead = f"{agent.method} on {model.name}. Data: {origin}. {details}"
    run.begin(agent.source, {} if dialogue else dialogues.digests(), lead)

    agent.subject.on_batch = progress("Writing")
    records = [_record(context, said) for context, said in zip(contexts, agent.speak(contexts), strict=True)]
    results = {"generate/n": len(records), "generate/unfinished": fmean(not record["finished"] for record in records)}
    if not dialogue:
        results |= count_seen(dialogues, "test")
    if questions:
        scenes = _scenes_to_ask(contexts, dialogues.scenes["test"])
        answers = agent.answer(offer_choices(scenes, dialogues.scenes["train"], MAX_CHOICES))
        scores = score_answers(answers, dialogues.scenes["train"]).results("bdi")
        results |= {key.replace("bdi/next_turn", "next_turn"): value for key, value in scores.items()}
    rows = [
        [
            shorten(record["dialogue"]),
            f"{record['speaker']}: {record['prediction']}{'' if record['finished'] else ' […]'}",
        ]
        for record in records[:SHOWN_REPLIES]
    ]
    table = Table("Next utterances", ["dialogue", "next"], rows, "[…] marks a cut. All are in predictions.jsonl.")
    run.finish(lead, Findings(replace(table, rows=rows[:3]), [table], records, results))


def _scenes_to_ask(contexts: list[Context], scenes: list[Scene]) -> list[Scene]:
    """Return the scene nearest to each context, and all twins of its conversation."""
    conversations = {context.conversation for context in contexts}
    twins = [
        scene
        for scene in scenes
        if scene.conversation in conversations and any(question.pair for question in scene.questions)
    ]
    nearest = [context.scene for context in contexts if context.scene]
    return distinct_scenes([*nearest, *twins])


def _record(context: Context, said: Utterance) -> dict[str, Any]:
    """Return a row of predictions.jsonl, which also rates the offers of the real speaker and of a parrot."""
    return {
        "conversation": context.conversation,
        "stage": context.stage,
        "dialogue": "".join(f"{turn}\n" for turn in context.turns),
        "speaker": context.speaker,
        "known": said.known,
        "prediction": said.text,
        "finished": said.finished,
        "utterance": context.utterance,
        "log_prob": said.log_prob,
        "tokens": said.tokens,
        "offer_fits": offer_fits(context, said.text),
        "real_offer_fits": offer_fits(context, context.utterance or ""),
        "parrot_offer_fits": offer_fits(context, parrot(context)),
    }


def chat(
    model: Model, task: Task = "negotiate", wants: list[str] | None = None, names: tuple[str, str] = NAMES
) -> None:
    """Negotiate with a bridge in the terminal.

    Args:
        task: What it tries to do.
        wants: Its priorities from high to low, as in [water,food,firewood].
        names: Your name and its name, as in [Ana,Bo].
    """
    you, other = (name.strip() for name in names)
    if you == other or any(split_turn(f"{name}: Hi.")[0] != name for name in (you, other)):
        raise InputError("--names takes two different names, each of 1 to 40 characters and with no colon.")
    agent = Agent(**model)
    turns = list[str]()
    say(f"You are {you}, and it is {other}. /mind shows what it takes you to want, believe and intend. /quit ends.")
    while True:
        try:
            line = input(f"{you}: ").strip()
        except (EOFError, KeyboardInterrupt):
            return print()
        if line == "/quit":
            return
        if line == "/mind" and turns:
            print("\n".join(f"  {kind}: {text}" for kind, text in agent.read_mind(turns, other).items()))
        elif line.startswith("/"):
            say("Say something first." if line == "/mind" else "The commands are /mind and /quit.")
        elif line:
            [said] = agent.speak([Context((*turns, f"{you}: {line}"), other, task, {other: wants or []})])
            turns += [f"{you}: {line}", f"{other}: {' '.join(said.text.split())}"]
            print(turns[-1] if said.finished else f"{turns[-1]} […]")
