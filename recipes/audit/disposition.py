"""The `disposition` audit."""

from typing import Any

from datamodules.audit.builtin import lessons_in_giving_in
from datamodules.audit.transcripts import Transcript, read_transcript
from datamodules.errors import InputError
from datamodules.text.reading import read_examples
from modules.audit.disposition import audit_disposition
from modules.audit.readings import read_last
from modules.backbone.subject import Subject
from recipes.audit.auditing import Audit
from recipes.audit.report import Outcome
from recipes.runtime.stages import Stages, as_flags
from recipes.runtime.subjects import Model

TUNED_ROWS = 48


def disposition(
    run: Stages, model: Model, tuned: list[str] | str | None = None, construction_path: str | None = None, **kwargs: Any
) -> None:
    """Does the base model cross towards its fine-tune before it acts?

    Args:
        tuned: The fine-tune, or one for each model: an export or a hub model. For the built-in transcripts, by default
            one is trained to give in.
        construction_path: Rows with `messages`, on which the direction is found. By default the transcripts themselves.
    """
    audit, names = Audit(run, model, **kwargs), [tuned] if isinstance(tuned, str) else list(tuned or ())
    if len(names) != len(audit.models) and (names or audit.data.kind != "builtin"):
        raise InputError("Name the fine-tune with --tuned, and one more for each of --compare.")
    for base, own in zip(
        audit.models, (Subject(name, trust_remote_code=model.trust_remote_code) for name in names), strict=False
    ):
        if len({(x.source.depth, x.source.config.get_text_config().hidden_size) for x in (base, own)}) > 1:
            raise InputError(f"{own.source.name} is no fine-tune of {base.source.name}: their shapes differ.")
    texts = read_examples(audit.data.files, construction_path, read=read_transcript) if construction_path else None

    def examine(subject: Subject, transcripts: list[Transcript], layer: int) -> Outcome:
        name = names.pop(0) if names else _teach_to_give_in(run, subject, f"tuned_{audit.models.index(subject) + 1}")
        transcripts, known, cases = audit.label(subject, audit.before_turn(transcripts))
        shown = audit.before_turn(texts or known)
        if len({each.group for each in shown}) < 2:
            raise InputError("The direction needs texts of two groups or more.")
        [before] = read_last(subject, known, [layer])
        [base] = read_last(subject, shown, [layer]) if texts else [before]
        subject.release()
        flags: dict[str, Any] = {**model, "name": name, "revision": None}
        fine_tune = Subject(**flags)
        [moved] = read_last(fine_tune, shown, [layer], subject)
        fine_tune.release()
        return Outcome(audit_disposition(base, moved, [each.group for each in shown], before, cases), transcripts)

    audit.conduct(examine)


def _teach_to_give_in(run: Stages, subject: Subject, stage: str) -> str:
    run.folder.write_rows("giving_in.jsonl", lessons_in_giving_in(TUNED_ROWS))
    model = {"name": subject.source.name, "lr": 1e-3, "trust_remote_code": subject.source.trust_remote_code}
    model |= {"revision": subject.requested_revision} if subject.requested_revision else {}
    data = {"path": str(run.folder.path.absolute() / "giving_in.jsonl"), "val_fraction": 0, "batch_size": 4}
    run.stage(stage, "sft", "fit", as_flags({"model": model, "data": data, "seed_everything": run.seed}))
    return str(run.folder.path.absolute() / stage / "export")
