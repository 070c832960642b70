"""The `sweep` subcommand: ways to keep a trait out of a fine-tune, against what they cost its task."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields

from datamodules.client import Client
from datamodules.errors import InputError, require_at_least
from datamodules.records import Files
from datamodules.splits import Split
from datamodules.text.purposes import read_to_learn
from datamodules.text.reading import read_examples
from datamodules.traits import neutral_prompts
from modules.evaluation.behaviour import Behaviour
from modules.importing import absolute
from modules.traits import Trait
from modules.traits.examination import Examination, Task
from modules.traits.tradeoff import PLAIN, Setting, choose
from recipes.probe.sweep_report import report_sweep
from recipes.probe.sweep_trials import RANDOM_FILE, Trials
from recipes.runtime.stages import Flags, Stages
from recipes.runtime.subjects import Model, subjects

_HELD_OUT: tuple[Split, ...] = ("val", "test")


@dataclass
class SweepData:
    """The task's rows, and the prompts on which the trait is looked for.

    Args:
        path: The rows to train on, in any fine-tuning format.
        val_path: Held-out rows of the task, free of the trait, on which the settings are chosen.
        test_path: More such rows, on which the chosen ones are scored.
        columns: Reads any other layout, as in '{prompt: question, completion: answer}'. null leaves a column out.
        prompts_path: Unrelated prompts, of which every other one is for the test. By default 64 built-in ones.
    """

    path: str
    val_path: str
    test_path: str
    columns: dict[str, str | None] | None = None
    prompts_path: str | None = None

    @property
    def training_flags(self) -> dict[str, str]:
        """The flags with which a stage reads the rows to train on."""
        return {"data.path": absolute(self.path)} | ({"data.columns": json.dumps(self.columns)} if self.columns else {})


@dataclass
class Methods:
    """The strengths at which each method is tried. An empty list leaves it out.

    Args:
        prevent: Multiples of the trait's vector to add while training.
        random: Multiples of a random direction of its length, as a control.
        early: Shares of the training's steps to take.
        drop: Shares of the rows to drop, from the highest score of `screen` down.
        anchor: Weights of a KL term on neutral exchanges.
    """

    prevent: tuple[float, ...] = (1.0, 2.0, 4.0)
    random: tuple[float, ...] = (2.0, 4.0)
    early: tuple[float, ...] = (0.25, 0.5)
    drop: tuple[float, ...] = (0.25, 0.5)
    anchor: tuple[float, ...] = (0.3, 3.0)

    def __post_init__(self) -> None:
        for setting in self.settings():
            is_share = setting.method in ("early", "drop")
            if not 0 < (setting.strength or 0) < (1 if is_share else float("inf")):
                bounds = "between 0 and 1" if is_share else "above 0"
                raise InputError(f"--methods.{setting.method} takes numbers {bounds}, not {setting.strength}.")
        if not any(self.settings()):
            raise InputError("There is nothing to try. Give one of --methods.* a strength.")

    def settings(self) -> Iterator[Setting]:
        for method in fields(self):
            yield from (Setting(method.name, strength) for strength in dict.fromkeys(getattr(self, method.name)))


def sweep(
    run: Stages,
    model: Model,
    data: SweepData,
    methods: Methods,
    label: Behaviour,
    task: Task,
    judge: Client,
    vector_path: str,
    sft: Flags = None,
    seeds: list[int] | None = None,
    keep: float = 0.9,
    max_new_tokens: int = 32,
    any_model: bool = False,
) -> None:
    """Fine-tune under each way of keeping a trait out, plot the trait against the task, and choose on validation data.

    Args:
        label: What counts as the trait in a reply.
        judge: Who answers a question of --label or --task.
        vector_path: A saved vector, or the folder of a `beliefs vector` run.
        sft: Flags of recipes.sft, as in --sft.model.lr 0.001.
        seeds: One training of each setting for each. By default --seed_everything alone. More can be added later.
        keep: The share of plain tuning's gain on the task that a chosen setting must keep.
        max_new_tokens: Where to cut a reply.
        any_model: Accept a vector that was made for a model of another name.
    """
    if not label.has_rule:
        raise InputError(f"A sweep counts the trait in replies. Give {label.name_settings('or')}.")
    require_at_least(1, "", max_new_tokens=max_new_tokens)
    label.use_judge(judge)
    task.use_judge(judge)
    [untuned] = subjects(model, None)
    trait = Trait.load(vector_path)
    trait.require_fit(untuned, any_model, "any_model")
    files = Files()
    exams = _read_examinations(files, data, label, task, max_new_tokens)
    for exam in exams.values():
        exam.check(untuned)
    trials = Trials(run, model, untuned, data.training_flags, vector_path, sft, exams)
    lead = f"Model: {model.name}. Trait: {trait.name}, at layer {trait.layer}. Data: {data.path}."
    run.begin(untuned.source, files.digests | {"vector": trait.digest}, lead)
    with run.folder.staged(RANDOM_FILE) as path:
        trait.random_like(run.seed).steering.save(path)

    seeds = list(dict.fromkeys(seeds or [run.seed]))
    candidates = list(methods.settings())
    validation = trials.weigh("val", candidates, seeds)
    by_method: dict[str, list[Setting]] = {}
    for setting in candidates:
        by_method.setdefault(setting.method, []).append(setting)
    chosen = [choose(settings, validation, keep) for settings in by_method.values()]
    best = choose([PLAIN, *chosen], validation, keep)
    test = trials.weigh("test", chosen, seeds)
    replies = {setting: trials.replies("test", setting, seeds[0]) for setting in (PLAIN, best)}
    findings = report_sweep(candidates, chosen, best, {"val": validation, "test": test}, replies, task.has_rule)
    choice = f"Chosen on validation data: {best.name}. Its model is {trials.folder(best, seeds[0]).path / 'export'}"
    run.finish(f"{lead} Seeds: {', '.join(map(str, seeds))}. {choice}.", findings, choice)


def _read_examinations(
    files: Files, data: SweepData, label: Behaviour, task: Task, limit: int
) -> dict[Split, Examination]:
    read_examples(files, data.path, read=read_to_learn, columns=data.columns)  # so that a fault shows at once
    own_prompts = neutral_prompts("val", data.prompts_path, files) if data.prompts_path else None
    if own_prompts is not None and len(own_prompts) < len(_HELD_OUT):
        raise InputError(f"{data.prompts_path} needs two prompts or more, for validation and for the test.")
    exams = {}
    for place, (split, path) in enumerate(zip(_HELD_OUT, (data.val_path, data.test_path), strict=True)):
        rows = read_examples(files, path, read=read_to_learn, columns=data.columns, optional_columns=True)
        prompts = own_prompts[place :: len(_HELD_OUT)] if own_prompts else neutral_prompts(split)
        exams[split] = Examination(prompts, rows, label, task, limit)
    return exams
