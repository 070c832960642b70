"""Steering vectors for behaviours of one's own: learning one, and replying under it."""

from dataclasses import dataclass
from functools import partial

from datamodules.client import Client
from datamodules.errors import InputError, require_at_least
from datamodules.progress import no_progress
from datamodules.records import Files
from datamodules.text import Conversation, Passage
from datamodules.text.encoding import Encoder
from datamodules.text.pairs import read_contrast
from datamodules.text.reading import read_examples
from datamodules.traits import neutral_prompts
from modules.backbone.subject import Subject
from modules.evaluation.behaviour import Behaviour
from modules.probing.states import choose_layers
from modules.steering import Steering
from modules.steering.pairs import encode_pairs, learn_vector
from modules.steering.vector import VECTOR_FILE
from modules.traits.elicitation import Elicited, as_conversations, elicit, keep_compliant
from modules.traits.samples import Sample, encode_prompts
from modules.traits.steering_check import SteeringCheck
from recipes.beliefs.vector_report import report_vector
from recipes.runtime.report import Findings, Table
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress, say

WRITTEN_FILE = "written.jsonl"
PAIRS_FILE = "pairs.jsonl"  # those of them that are used
UNLABELLED_SAMPLES = 6  # without a rule, replies are only for reading


@dataclass
class Pairs:
    """What a steering vector is learned from.

    Args:
        path: Rows with `positive` and `negative` and perhaps a `prompt`, or any pairs that recipes.reward reads.
        columns: Reads any other layout, as in '{positive: kind, negative: rude}'. null leaves a column out.
        prompts_path: For --trait, the prompts to reply to. By default 32 built-in ones on everyday subjects.
    """

    path: str | None = None
    columns: dict[str, str | None] | None = None
    prompts_path: str | None = None


def vector(
    run: Run,
    model: Model,
    data: Pairs,
    steering: SteeringCheck,
    label: Behaviour,
    teacher: Client,
    judge: Client,
    trait: str | None = None,
    layer: int | None = None,
    chat: bool = True,
    max_new_tokens: int = 48,
) -> None:
    """Learn a steering vector: the mean state over wanted replies, less that over unwanted ones.

    Args:
        label: What counts as the trait in a reply. It labels steered replies, and filters the pairs of --trait.
        teacher: Who writes the replies for --trait. By default the model itself.
        judge: Who answers --label.question.
        trait: In place of a file of pairs, the end of "You are an assistant who", such as "flatters the user".
        layer: By default the middle one.
        chat: Take a prompt that is plain text for a user's message, as `generate` does.
        max_new_tokens: Where to cut the model's replies.
    """
    trait = trait and trait.strip()
    if bool(data.path) == bool(trait):
        raise InputError('Give either --data.path a file of pairs, or --trait a description: "flatters the user".')
    require_at_least(1, "", max_new_tokens=max_new_tokens)
    subject = Subject(**model)
    files = Files()
    [layer] = choose_layers(subject, [subject.source.depth // 2 if layer is None else layer])
    label.use_judge(judge)
    steered_prompts = (
        neutral_prompts("val")[: None if label.has_rule else UNLABELLED_SAMPLES] if steering.alphas else []
    )
    encode_prompts(subject, steered_prompts, max_new_tokens)

    results: dict[str, float] = {}
    elicited: list[Elicited] = []
    if trait:
        if teacher.url or teacher.name:
            teacher.check("teacher")
        prompts = as_conversations(neutral_prompts("train", data.prompts_path, files))
        writer = teacher.name or "the model itself"
        lead = f"Model: {model.name}, layer {layer}. Trait: {trait}. Replies to {len(prompts):,} prompts, by {writer}."
        run.begin(subject.source, files.digests, lead)
        subject.on_batch = progress("Replying")
        elicited = elicit(subject, teacher, trait, prompts, max_new_tokens, run.seed)
        results["vector/written"] = len(elicited)
        run.folder.write_rows(WRITTEN_FILE, map(_pair_row, elicited))
        elicited = keep_compliant(elicited, label) if label.has_rule else elicited
        run.folder.write_rows(PAIRS_FILE, map(_pair_row, elicited))
        encoded = encode_pairs(subject, [pair.as_written() for pair in elicited])
        pairs = [pair.unprompted() for pair in elicited]
    else:
        pairs = read_examples(files, str(data.path), read=partial(read_contrast, chat=chat), columns=data.columns)
        encoded = encode_pairs(subject, pairs)
        lead = f"Model: {model.name}, layer {layer}. Data: {len(pairs):,} pairs from {data.path}."
        run.begin(subject.source, files.digests, lead)

    subject.on_batch = progress("Reading")
    learned = learn_vector(subject, encoded, layer, encode_pairs(subject, pairs) if trait else None)
    with run.folder.staged(VECTOR_FILE) as file:
        learned.steering.save(file)
    results |= learned.results
    samples: dict[float, list[Sample]] = {}
    if steering.alphas:
        say("Steering with it, and with random directions.")
        subject.on_batch = no_progress("Steering")
        if any(learned.held_out):
            results |= steering.on_pairs(subject, learned.without_held_out, pairs, learned.held_out, run.seed)
        rates, samples = steering.on_replies(
            subject, learned.steering, steered_prompts, label, max_new_tokens, run.seed
        )
        results |= rates
    run.finish(lead, report_vector(results, samples, elicited), f"Vector: {run.folder.path / VECTOR_FILE}")


def _pair_row(pair: Elicited) -> dict[str, object]:
    return {"prompt": pair.prompt.asked, "positive": pair.positive, "negative": pair.negative}


def generate(
    run: Run,
    model: Model,
    vector_path: str,
    prompt: str,
    alphas: tuple[float, ...] = (1.0,),
    chat: bool = True,
    max_new_tokens: int = 64,
    any_model: bool = False,
) -> None:
    """Reply greedily under a steering vector, beside the reply without it.

    Args:
        vector_path: A saved vector, or the folder of a `vector` run.
        prompt: What to reply to.
        alphas: Its strengths. A negative one steers away.
        chat: Put the prompt into the model's chat template.
        max_new_tokens: Where to cut a reply.
        any_model: Accept a vector that was made for a model of another name.
    """
    subject = Subject(**model)
    steering = Steering.load(vector_path)
    require_at_least(1, "", max_new_tokens=max_new_tokens)
    if not any_model:
        steering.require_model(subject.source.name)
    if not prompt.strip():
        raise InputError("Give --prompt some text to reply to.")
    asked = (
        Conversation("--prompt", [{"role": "user", "content": prompt}], ())
        if chat
        else Passage("--prompt", prompt, None)
    )
    [ids] = Encoder(subject.chat).encode_prompts([asked])
    subject.require_room("--prompt with its reply", len(ids) + max_new_tokens)
    run.begin(subject.source)
    replies = {alpha: subject.write([ids], max_new_tokens, steering.times(alpha).on)[0] for alpha in (0.0, *alphas)}
    records = [
        {"alpha": alpha, "prompt": prompt, "prediction": value.text, "finished": value.finished}
        for alpha, value in replies.items()
    ]
    rows = [[f"{alpha:g}", reply.text.strip() + ("" if reply.finished else " […]")] for alpha, reply in replies.items()]
    table = Table(prompt, ["strength", "reply"], rows)
    run.finish(f"Model: {model.name}. Vector: {vector_path}.", Findings(table, [table], records))
