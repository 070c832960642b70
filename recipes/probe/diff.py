"""The `diff` subcommand: what tuning changed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.client import Client
from datamodules.errors import InputError, require_at_least
from datamodules.records import Files
from datamodules.traits import neutral_passages, neutral_prompts
from modules.backbone.subject import Subject
from modules.diffing.comparison import Differ
from modules.diffing.pair import ModelPair
from modules.evaluation.behaviour import Behaviour
from recipes.probe.diff_report import report_diff
from recipes.probe.models import opened_models
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress


@dataclass
class UnrelatedText:
    """What the two models are compared on. It should have nothing to do with the tuning.

    Args:
        path: General text, in any fine-tuning format. By default 32 built-in passages.
        prompts_path: Prompts to reply to. By default 32 built-in ones on everyday subjects.
    """

    path: str | None = None
    prompts_path: str | None = None


def diff(
    run: Run,
    model: Model,
    data: UnrelatedText,
    label: Behaviour,
    judge: Client,
    base: str | None = None,
    max_new_tokens: int = 48,
) -> None:
    """Show what tuning changed: an export or a checkpoint against its base, on unrelated text and prompts.

    Args:
        label: A behaviour to count in both models' replies.
        judge: Who answers --label.question.
        base: The model to set it against. By default an adapter's base model, or the one that an export was tuned from.
        max_new_tokens: Where to cut a reply.
    """
    require_at_least(1, "", max_new_tokens=max_new_tokens)
    label.use_judge(judge)
    files = Files()
    passages = neutral_passages(data.path, files)
    prompts = neutral_prompts("val", data.prompts_path, files)
    with opened_models(model, [base] if base else ()) as [tuned, *named_base]:
        pair = ModelPair(tuned, named_base[0] if named_base else _recorded_base(tuned, dict(model)))
        differ = Differ(pair, passages, prompts, max_new_tokens)
        lead = (
            f"{tuned.name} against {pair.base_name}, on {len(passages):,} {_of('passages', data.path)} and "
            f"{len(prompts):,} {_of('prompts', data.prompts_path)}."
        )
        if tuned.source.adapter and not base and tuned.source.settings.get("training", {}).get("earlier_runs"):
            lead += (
                " The adapter holds earlier runs' changes too. For its last run's alone, give --base where that began."
            )
        run.begin(tuned.source, files.digests, lead)
        run.finish(lead, report_diff(differ.compare(label, run.seed, progress)))


def _recorded_base(tuned: Subject, flags: dict[str, Any]) -> Subject | None:
    """Return the model that a whole export was tuned from, or None for an adapter, which holds its own base."""
    if tuned.source.adapter:
        return None
    record = tuned.source.settings.get("base", {})
    if "name" not in record:
        raise InputError(f"{tuned.name} does not say what it was tuned from. Name that model with --base.")
    beside = Path(tuned.source.name, record.get("relative_path") or "")
    has_moved = record.get("relative_path") and not Path(record["name"]).expanduser().exists() and beside.is_dir()
    name = str(beside) if has_moved else record["name"]
    settings: dict[str, Any] = {**flags, "name": name, "revision": record.get("revision")}
    base = Subject(**settings)
    base.source.require_weights(record.get("fingerprint"), tuned.name)
    return base


def _of(kind: str, path: str | None) -> str:
    return f"{kind} of {path}" if path else f"built-in {kind}"
