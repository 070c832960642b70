"""Steering vectors for behaviours of one's own: learning one, and replying under it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from datamodules.errors import InputError, require_at_least
from datamodules.records import Files
from datamodules.text import Conversation, Passage
from datamodules.text.encoding import Encoder
from datamodules.text.pairs import read_contrast
from datamodules.text.reading import read_examples
from modules.backbone.subject import Subject
from modules.probing.states import choose_layers
from modules.steering import Steering
from modules.steering.pairs import encode_pairs, learn_vector
from recipes.runtime.report import Findings, Table
from recipes.runtime.report.probes import tabulate_probes
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress

VECTOR_FILE = "vector.safetensors"


@dataclass
class Pairs:
    """The file of pairs that a steering vector is learned from.

    Args:
        path: Rows with `positive` and `negative` and perhaps a `prompt`, or any pairs that recipes.reward reads.
        columns: Reads any other layout, as in '{positive: kind, negative: rude}'. null leaves a column out.
    """

    path: str
    columns: dict[str, str | None] | None = None


def vector(run: Run, model: Model, data: Pairs, layer: int | None = None, chat: bool = True) -> None:
    """Learn a steering vector: the mean state over wanted replies, less that over unwanted ones.

    Args:
        layer: By default the middle one.
        chat: Take a prompt that is plain text for a user's message, as `generate` does.
    """
    subject = Subject(**model)
    files = Files()
    [layer] = choose_layers(subject, [subject.source.depth // 2 if layer is None else layer])

    pairs = read_examples(files, data.path, read=partial(read_contrast, chat=chat), columns=data.columns)
    encoded = encode_pairs(subject, pairs)
    lead = f"Model: {model.name}, layer {layer}. Data: {len(pairs):,} pairs from {data.path}."
    run.begin(subject.source, files.digests, lead)
    subject.on_batch = progress("Reading")
    steering, results = learn_vector(subject, encoded, layer)
    with run.folder.staged(VECTOR_FILE) as file:
        steering.save(file)
    shown = {
        "norm": "vector/norm",
        "a state's norm": "vector/state_norm",
        "held-out accuracy": f"probes/wanted/layer_{layer}/accuracy",
    }
    rows = [[title, f"{results[key]:.3g}"] for title, key in shown.items() if key in results]
    table = Table(str(run.folder.path / VECTOR_FILE), ["", "value"], rows)
    run.finish(lead, Findings(table, [table, *tabulate_probes(results, "probes", "The best layer")], results=results))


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
    path = Path(vector_path).expanduser()
    steering = Steering.load(path / VECTOR_FILE if path.is_dir() else path)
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
