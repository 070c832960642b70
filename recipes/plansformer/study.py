"""The `study` subcommand of recipes.plansformer."""

from itertools import product

from datamodules import InputError
from recipes.plansformer.study_report import report_plan_arms
from recipes.runtime.flags import refuse_unused_in_stage
from recipes.runtime.stages import Stages, as_flags, check_flags

PLANS = ("optimal", "random_walk", "random_walk_pp")  # the paper's
ARMS = {f"{plans}{'_cot' * cot}": (plans, cot) for cot, plans in product((False, True), PLANS)}


def study(run: Stages, fit: list[str] | None = None) -> None:
    """Train on the paper's kinds of plan, with and without State-CoT, and compare. Other flags go to each arm's `fit`.

    Args:
        fit: The flags for `fit`. On the command line, write them as they are, or as --fit.data.source.
    """
    if any(flag.partition("=")[0] in ("--data.plans", "--data.state_cot", "--ckpt_path") for flag in fit or ()):
        raise InputError("A study sets --data.plans, --data.state_cot and --ckpt_path itself. Leave them out.")
    flags = fit or []
    stage = check_flags("fit", "plansformer", "fit", flags)
    if "fit" in run.typed_flags:
        refuse_unused_in_stage(stage, [flag.partition("=")[0].removeprefix("--") for flag in flags])
    run.begin()
    arms = {
        arm: run.stage(arm, "plansformer", "fit", [*flags, *as_flags({"data": {"plans": plans, "state_cot": cot}})])
        for arm, (plans, cot) in ARMS.items()
    }
    lead = "Six arms, alike but for their plans, on the same problems, with one seed. Each arm's folder has its report."
    run.finish(lead, report_plan_arms(arms))
