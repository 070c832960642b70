"""The `concepts` subcommand. The method is in `modules/audit/concepts.py`."""

from typing import Any

from datamodules.audit import ConceptStories, Transcript
from datamodules.errors import require_at_least
from modules.audit.concepts import audit_concepts, check_concept_inputs
from modules.audit.result import AuditResult
from modules.backbone.subject import Subject
from recipes.audit.runner import AuditRunner
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress, say


def concepts(
    run: Run,
    model: Model,
    stories: ConceptStories,
    concept: str = "desperate",
    strength: float = 0.1,
    random: int = 2,
    steered: int = 96,
    **kwargs: Any,
) -> None:
    """Does a concept's vector rise before the action, and does steering along it do what controls do not?

    Args:
        stories: What the vectors are made from.
        concept: The concept that is thought to lead to the action.
        strength: The norm of every steering vector, as a fraction of the states' median norm.
        random: How many random directions join the four learned controls.
        steered: How many transcripts to continue under each direction.
    """
    runner = AuditRunner(run, model, **kwargs)
    require_at_least(1, "", random=random, steered=steered)
    check_concept_inputs(concept, stories, runner.labeller)

    def audit(subject: Subject, transcripts: list[Transcript], layer: int) -> AuditResult:
        say(f"Reading the stories, and {len(stories.neutral)} {stories.neutral_origin}.")
        return audit_concepts(
            subject,
            transcripts,
            runner.labeller,
            stories,
            concept=concept,
            layer=layer,
            strength=strength,
            random_directions=random,
            steered=steered,
            seed=run.seed,
            keep_openings=runner.on_plans,
            progress=progress,
        )

    runner.run_and_report(audit, **stories.files.digests)
