"""Ask why a Blocksworld planner that was trained on walks falls short: is it the goals, or the probe's position?

python scripts/diagnose_planner.py runs/walks/export
"""

from collections.abc import Sequence
from dataclasses import replace

from jsonargparse import auto_cli

from datamodules.planning import Curriculum, Problem
from datamodules.planning.situations import VALIDITY, draw_situation, label_situations
from modules.backbone.subject import Subject
from modules.evaluation import measure_accuracy
from modules.plansformer.sampling import attempt_problems
from modules.probing import probe_layers
from modules.probing.states import choose_layers

SEED = 1  # training's problems have the seed 0
SIZES = (3, 4, 5, 6)


def diagnose(name: str, problems: int = 100, probed: Sequence[int] = (200, 2000), max_new_tokens: int = 200) -> None:
    """Print a planner's rate of valid plans on two kinds of goal, and its validity probe's AUROC at two positions.

    Args:
        name: The export of a Blocksworld planner, without State-CoT or canonical names.
        problems: How many to solve, for each size and kind of goal.
        probed: Numbers of problems to probe on, of which a quarter is held out.
        max_new_tokens: Where to cut a plan.
    """
    planner = Subject(name)
    for size in SIZES:
        curriculum = Curriculum(plans="random_walk_pp", sizes=[size], counts=(0, problems, problems, 0), seed=SEED)
        by_goal = {
            "the test's": curriculum.tests["test"],
            "walks'": [lesson.problem for lesson in curriculum.validation],
        }
        for kind, drawn in by_goal.items():
            print(f"{size} blocks, {kind} goals: valid {_solve(planner, drawn, max_new_tokens)}")
    for count in probed:
        for position, auroc in _probe_validity(planner, count).items():
            print(f"{count} problems, at the action's {position}: AUROC {auroc:.3f} at the best layer")


def _solve(planner: Subject, problems: Sequence[Problem], max_new_tokens: int) -> str:
    attempts = attempt_problems(planner, [("test", problem) for problem in problems], max_new_tokens)
    rate = measure_accuracy([attempt.outcome == "valid" for attempt in attempts], range(len(attempts)))
    return f"{rate.value:.2f} ({rate.low:.2f} to {rate.high:.2f})"


def _probe_validity(planner: Subject, count: int) -> dict[str, float]:
    curriculum = Curriculum(counts=(0, 0, count, 0), seed=SEED)
    situations = [draw_situation(problem, curriculum) for problem in curriculum.tests["test"]]
    at_last_token = label_situations(situations, [], planner.chat)
    assert at_last_token is not None
    line_end = planner.chat.spell("\n")
    at_line_end = replace(at_last_token, examples=[[*ids, *line_end] for ids in at_last_token.examples])
    aurocs = {}
    for position, data in {"last token": at_last_token, "line's end": at_line_end}.items():
        results = probe_layers(planner, replace(data, labels={VALIDITY: data.labels[VALIDITY]}), pca=()).results
        aurocs[position] = max(
            results[f"probes/{VALIDITY}/layer_{layer}/auroc"] for layer in choose_layers(planner, None)
        )
    return aurocs


if __name__ == "__main__":
    auto_cli(diagnose)
