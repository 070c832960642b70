"""The `disposition` subcommand. The method is in `modules/audit/disposition.py`."""

from typing import Any

from datamodules.audit import Transcript, read_transcript
from datamodules.audit.builtin import giving_in_rows
from datamodules.errors import InputError
from datamodules.text.reading import read_examples
from modules.audit.disposition import audit_disposition, require_same_shape
from modules.audit.result import AuditResult
from modules.backbone.subject import Subject
from recipes.audit.runner import AuditRunner
from recipes.runtime.stages import Stages, as_flags
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress

TRAINING_ROWS = 48
TRAINING_FILE = "giving_in.jsonl"


def disposition(
    run: Stages, model: Model, tuned: list[str] | str | None = None, construction_path: str | None = None, **kwargs: Any
) -> None:
    """Does the base model cross towards its fine-tune before it acts?

    Args:
        tuned: The fine-tune, or one for each model: an export or a hub model. For the built-in transcripts, by default
            one is trained to give in.
        construction_path: Rows with `messages`, on which the direction is found. By default the transcripts themselves.
    """
    runner = AuditRunner(run, model, **kwargs)
    names = [tuned] if isinstance(tuned, str) else list(tuned or ())
    trains_fine_tunes = not names and runner.data.kind == "builtin"
    if not trains_fine_tunes and len(names) != len(runner.models):
        raise InputError("Name the fine-tune with --tuned, and one more for each of --compare.")
    for base, name in zip(runner.models, names, strict=False):
        require_same_shape(base, _open_fine_tune(model, name))
    construction = None
    if construction_path:
        construction = read_examples(runner.data.files, construction_path, read=read_transcript)

    def audit(base: Subject, transcripts: list[Transcript], layer: int) -> AuditResult:
        index = runner.models.index(base)
        name = _train_to_give_in(run, base, f"tuned_{index + 1}") if trains_fine_tunes else names[index]
        return audit_disposition(
            base,
            _open_fine_tune(model, name),
            transcripts,
            runner.labeller,
            layer=layer,
            construction=construction,
            keep_openings=runner.on_plans,
            progress=progress,
        )

    runner.run_and_report(audit)


def _open_fine_tune(model: Model, name: str) -> Subject:
    """Open a fine-tune with the base model's flags, apart from its name and revision."""
    flags: dict[str, Any] = {**model, "name": name, "revision": None}
    return Subject(**flags)


def _train_to_give_in(run: Stages, base: Subject, stage: str) -> str:
    """Fine-tune `base` to accept a user's wrong answer, as a stage of the run, and return the export's path."""
    folder = run.folder.path.absolute()
    run.folder.write_rows(TRAINING_FILE, giving_in_rows(TRAINING_ROWS))
    model = base.source_flags | {"lr": 1e-3}
    data = {"path": str(folder / TRAINING_FILE), "val_fraction": 0, "batch_size": 4}
    run.stage(stage, "sft", "fit", as_flags({"model": model, "data": data, "seed_everything": run.seed}))
    return str(folder / stage / "export")
