"""The `shorten` subcommand of recipes.plansformer: rounds of training on a planner's own shortest plans."""

from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Any

from datamodules.errors import InputError, require_at_least
from datamodules.planning.datamodule import PlanDataModule
from datamodules.planning.given_plans import read_lessons, with_cheaper_plans
from datamodules.planning.lessons import Lesson
from datamodules.records import Files
from modules.backbone.subject import Subject
from modules.plansformer import score_attempts
from modules.plansformer.sampling import attempt_problems, sample_valid_plans
from modules.plansformer.scratch import began_from_scratch
from recipes.plansformer.flags import NOTATION
from recipes.plansformer.problems import as_row
from recipes.plansformer.shorten_report import report_rounds
from recipes.runtime.arguments import flatten
from recipes.runtime.flags import refuse_unused_in_stage
from recipes.runtime.functions import FlagsOf
from recipes.runtime.origin import recall_history
from recipes.runtime.stages import Flags, Stages, as_flags, check_flags
from recipes.runtime.terminal import progress

SCRATCH_LR = 0.001  # under AdamW. The default for a pretrained model would leave a small one as it is
_FOR_TRAINING = ("batch_size", "num_workers", "max_length", "layout", "max_row_tokens")
Planner = Annotated[Any, FlagsOf(Subject, ("device_map", "thinking", "revision", "max_length"), {"batch_size": 128})]
Problems = Annotated[Any, FlagsOf(PlanDataModule, (*NOTATION, *_FOR_TRAINING, "plans_path"))]


def shorten(run: Stages, model: Planner, data: Problems, rounds: int = 2, samples: int = 8, fit: Flags = None) -> None:
    """Make a trained planner's plans shorter, by training it on the shortest of its own valid samples.

    Args:
        rounds: How often to sample and train.
        samples: Plans to sample for each training problem, in each round.
        fit: Flags for each round's `fit`, as in --fit.model.lr 0.001.
    """
    require_at_least(1, "", rounds=rounds, samples=samples)
    planner = Subject(**model)
    problems = _open_problems(planner, data)
    fitting = _fitting_flags(run, planner, data, fit)
    taught = problems.curriculum.training
    lead = (
        f"Model: {model.name}. Data: {problems.describe()}, with {len(taught):,} training plans. "
        f"Each round samples {samples} plans for each problem."
    )
    run.begin(planner.source, problems.digests(), lead)

    planner.on_batch = progress("Testing the planner as it is")
    attempts = attempt_problems(planner, problems.tests, problems.plan_limit)
    results = {"start": score_attempts(attempts, problems.curriculum) | _compare_lessons(taught, taught)}
    distinct = list(dict.fromkeys(lesson.problem for lesson in taught))
    best = taught
    for number in range(1, rounds + 1):
        name = f"round_{number}"
        plans_path = run.folder.path.absolute() / f"{name}_plans.jsonl"
        if not plans_path.exists():
            planner.on_batch = progress(f"Sampling for round {number}")
            sampled = sample_valid_plans(planner, distinct, samples, problems.plan_limit, f"{run.seed}/{name}")
            lessons = dict.fromkeys(with_cheaper_plans(best, sampled))
            run.folder.write_rows(plans_path.name, (as_row(*lesson) for lesson in lessons))
        planner.release()
        best = with_cheaper_plans(taught, read_lessons(Files(), plans_path, taught))
        flags = as_flags(fitting, {"model.name": planner.name, "data.plans_path": str(plans_path)})
        results[name] = run.stage(name, "plansformer", "fit", flags) | _compare_lessons(taught, best)
        model.name = str(run.folder.path.absolute() / name / "export")
        planner = Subject(**model)
    run.finish(lead, report_rounds(results), f"The last round's planner is {planner.name}.")


def _open_problems(planner: Subject, flags: Any) -> PlanDataModule:
    """Return the problems as `fit` would draw them for this planner."""
    exported = planner.source.settings
    if exported.get("recipe") != "plansformer":
        raise InputError("`shorten` needs a trained planner. Give --model.name the export of a `fit`.")
    notation: dict[str, Any] = {name: exported.get(name) for name in NOTATION}
    problems = PlanDataModule(planner.chat, **flags, **notation)
    problems.history = recall_history(planner.source)
    problems.fitting = True
    if problems.curriculum.plans == "optimal":
        raise InputError("Optimal plans cannot be shortened. Pass --data.plans satisficing, with larger --data.sizes.")
    if not problems.curriculum.counts[0]:
        raise InputError("There are no problems to train on. Raise --data.counts.")
    return problems


def _fitting_flags(run: Stages, planner: Subject, data: Any, fit: Flags) -> dict[str, Any]:
    """Return the flags that all rounds share, which train on the problems that are sampled for."""
    shared = dict(flatten({"data": dict(data)})) | {"model.trust_remote_code": planner.source.trust_remote_code}
    given = dict(flatten(fit))
    fixed = {*shared, "model.name", "preset", "config", *(f"data.{name}" for name in (*NOTATION, "plans_path"))}
    if taken := sorted(given.keys() & fixed):
        raise InputError(f"--fit.{taken[0]} would sample for one thing and train on another. Leave out `fit.`.")
    defaults = {"model.lr": SCRATCH_LR} if began_from_scratch(planner.source) else {}
    flags = defaults | {"probes.every_n_steps": 0, "seed_everything": run.seed} | shared | given
    stage = check_flags("--fit", "plansformer", "fit", as_flags(flags, {"model.name": planner.name}))
    refuse_unused_in_stage(stage, run.typed_flags, "fit.")
    return flags


def _compare_lessons(taught: Sequence[Lesson], best: Sequence[Lesson]) -> dict[str, float]:
    """Return the share of training plans that are shorter than the teacher's, and the ratio of their total costs."""
    teachers_cost = sum(lesson.cost for lesson in taught)
    return {
        "data/train/shortened": fmean(new.cost < old.cost for old, new in zip(taught, best, strict=True)),
        "data/train/cost_over_teacher": float(sum(lesson.cost for lesson in best) / (teachers_cost or 1)),
    }
