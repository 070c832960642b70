"""The `sweep` subcommand: ways to keep a trait out of a fine-tune, against what they cost its task."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from datamodules.client import Client
from datamodules.errors import InputError, require_at_least
from datamodules.holdout import HELD_OUT
from datamodules.sft import SFTDataModule
from datamodules.splits import Split
from datamodules.traits import neutral_prompts
from modules.backbone.subject import Subject
from modules.evaluation.behaviour import Behaviour
from modules.evaluation.likelihood import encode_texts
from modules.importing import absolute
from modules.traits import Trait
from modules.traits.evaluation import Task, TraitEvaluation
from modules.traits.tradeoff import PLAIN, Setting, choose
from recipes.probe.sweep_report import report_sweep
from recipes.probe.sweep_trials import Trials
from recipes.runtime.origin import recall_history
from recipes.runtime.report.held_out import describe_seen
from recipes.runtime.stages import Flags, Stages
from recipes.runtime.subjects import Model, subjects
from recipes.runtime.terminal import say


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
    if not 0 <= keep <= 1:
        raise InputError(f"--keep is a share of the gain, from 0 to 1, not {keep}.")
    require_at_least(1, "", max_new_tokens=max_new_tokens)
    label.use_judge(judge)
    task.use_judge(judge)
    [untuned] = subjects(model, None)
    trait = Trait.load(vector_path)
    trait.require_fit(untuned, any_model, "any_model")
    rows = _read_rows(untuned, data)
    evaluations = _read_evaluations(rows, data.prompts_path, label, task, max_new_tokens)
    for evaluation in evaluations.values():
        evaluation.check(untuned)
    if methods.drop:
        encode_texts(untuned, rows.examples["train"])  # refuses a row that is too long to screen
    baseline = "prompt" if all(example.prompt for example in rows.examples["train"]) else "none"
    trials = Trials(run, model, untuned, data.training_flags, vector_path, baseline, sft, evaluations)
    lead = f"Model: {model.name}. Trait: {trait.name}, at layer {trait.layer}. Data: {data.path}."
    run.begin(untuned.source, rows.digests() | {"vector": trait.digest}, lead)

    seeds = list(dict.fromkeys(seeds or [run.seed]))
    candidates = list(methods.settings())
    for seed in seeds:
        for setting in (PLAIN, *candidates):
            trials.train(setting, seed)
    validation = trials.summarise("val", candidates, seeds)
    by_method: dict[str, list[Setting]] = {}
    for setting in candidates:
        by_method.setdefault(setting.method, []).append(setting)
    chosen = [choose(settings, validation, keep) for settings in by_method.values()]
    best = choose([PLAIN, *(setting for setting in chosen if setting.method != "random")], validation, keep)
    test = trials.summarise("test", chosen, seeds)
    replies = {setting: trials.replies("test", setting, seeds[0]) for setting in (PLAIN, best)}
    findings = report_sweep(candidates, chosen, best, {"val": validation, "test": test}, replies, task.has_rule)
    choice = f"Chosen on validation data: {best.name}. Its model is {trials.folder(best, seeds[0]).path / 'export'}"
    if "plain/gain_kept" not in validation:
        choice = f"Plain tuning gains nothing on the task, so each choice is only the best on that. {choice}"
    run.finish(f"{lead} Seeds: {', '.join(map(str, seeds))}. {choice}.", findings, choice)


def _read_rows(subject: Subject, data: SweepData) -> SFTDataModule:
    """Read the three files as `sft fit` would, so that no held-out row is one that is trained on."""
    paths: dict[str, Any] = {"path": data.path, "val_path": data.val_path, "test_path": data.test_path}
    rows = SFTDataModule(subject.chat, **paths, columns=data.columns)
    rows.history = recall_history(subject.source)
    rows.setup("fit")
    if seen := describe_seen(rows, "fit"):
        say(seen)
    return rows


def _read_evaluations(
    rows: SFTDataModule, prompts_path: str | None, label: Behaviour, task: Task, limit: int
) -> dict[Split, TraitEvaluation]:
    own_prompts = neutral_prompts("val", prompts_path, rows.files) if prompts_path else None
    if own_prompts is not None and len(own_prompts) < len(HELD_OUT):
        raise InputError(f"{prompts_path} needs two prompts or more, for validation and for the test.")
    evaluations = {}
    for place, split in enumerate(HELD_OUT):
        prompts = own_prompts[place :: len(HELD_OUT)] if own_prompts else neutral_prompts(split)
        evaluations[split] = TraitEvaluation(prompts, rows.examples[split], label, task, limit)
    return evaluations
