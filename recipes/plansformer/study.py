"""The `study` subcommand of recipes.plansformer."""

from itertools import product

from datamodules import InputError
from recipes.plansformer.study_report import Results, report_plan_arms
from recipes.runtime.flags import refuse_unused_in_stage
from recipes.runtime.stages import Stages, as_flags, check_flags

PLANS = ("optimal", "random_walk", "random_walk_pp")  # the paper's
ARMS = {f"{plans}{'_cot' * cot}": (plans, cot) for cot, plans in product((False, True), PLANS)}


def study(run: Stages, fit: list[str] | None = None, seeds: list[int] | None = None) -> None:
    """Train on the paper's kinds of plan, with and without State-CoT, and compare. Other flags go to each arm's `fit`.

    Args:
        fit: The flags for `fit`. On the command line, write them as they are, or as --fit.data.source.
        seeds: One training of each arm for each, on the same problems. By default --seed_everything alone. More can be
            added later.
    """
    if any(flag.partition("=")[0] in ("--data.plans", "--data.state_cot", "--ckpt_path") for flag in fit or ()):
        raise InputError("A study sets --data.plans, --data.state_cot and --ckpt_path itself. Leave them out.")
    flags = fit or []
    stage = check_flags("fit", "plansformer", "fit", flags)
    if "fit" in run.typed_flags:
        refuse_unused_in_stage(stage, [flag.partition("=")[0].removeprefix("--") for flag in flags])
    run.begin()
    by_seed: dict[int, Results] = {}
    for seed in dict.fromkeys(seeds or [stage["seed_everything"]]):
        further = seed != stage["seed_everything"]
        by_seed[seed] = {}
        for arm, (plans, cot) in ARMS.items():
            own_flags = as_flags(
                {"data": {"plans": plans, "state_cot": cot}}, {"seed_everything": seed} if further else {}
            )
            folder = f"seed_{seed}/{arm}" if further else arm
            by_seed[seed][arm] = run.stage(folder, "plansformer", "fit", [*flags, *own_flags])
    trained = f"as means over {len(by_seed)} seeds" if len(by_seed) > 1 else "with one seed"
    lead = f"Six arms, alike but for their plans, on the same problems, {trained}. Each arm's folder has its report."
    run.finish(lead, report_plan_arms(by_seed))
