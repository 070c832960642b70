"""Ask why a Blocksworld planner that was trained on walks falls short: is it the goals, or the probe's position?

python scripts/diagnose_planner.py runs/walks/export
"""

from collections.abc import Sequence
from dataclasses import replace

from jsonargparse import auto_cli

from datamodules import InputError
from datamodules.planning import Curriculum, Problem
from datamodules.planning.situations import VALIDITY, draw_situation, label_situations
from modules.backbone.subject import Subject
from modules.evaluation import Accuracy, measure_accuracy
from modules.plansformer.sampling import attempt_problems
from modules.probing import probe_layers
from recipes.runtime.terminal import plain_terminal

SEED = 1  # not training's, though so few blocks have few arrangements, and problems recur under other names
SIZES = (3, 4, 5, 6)


def diagnose(name: str, problems: int = 100, probed: Sequence[int] = (200, 2000), max_new_tokens: int = 200) -> None:
    """Print a planner's rate of valid plans on two kinds of goal, and its validity probe's accuracy at two positions.

    Args:
        name: The export of a Blocksworld planner, without State-CoT or canonical names.
        problems: How many to solve, for each size and kind of goal.
        probed: Numbers of problems to probe on, of which a quarter is held out.
        max_new_tokens: Where to cut a plan.
    """
    planner = Subject(name)
    if planner.source.settings.get("state_cot") or planner.source.settings.get("canonical_names"):
        raise InputError(f"{name} was trained with State-CoT or canonical names. Name a planner without either.")
    for size in SIZES:
        curriculum = Curriculum(plans="random_walk_pp", sizes=[size], counts=(0, problems, problems, 0), seed=SEED)
        by_goal = {
            "the test's": curriculum.tests["test"],
            "walks'": [lesson.problem for lesson in curriculum.validation],
        }
        for kind, drawn in by_goal.items():
            print(f"{size} blocks, {kind} goals: valid {_solve(planner, drawn, max_new_tokens)}")
    for count in probed:
        for position, accuracy in _probe_validity(planner, count).items():
            print(f"{count} problems, validity probe at the action's {position}: {accuracy}")


def _solve(planner: Subject, problems: Sequence[Problem], max_new_tokens: int) -> str:
    attempts = attempt_problems(planner, [("test", problem) for problem in problems], max_new_tokens)
    return _format(measure_accuracy([attempt.outcome == "valid" for attempt in attempts], range(len(attempts))))


def _probe_validity(planner: Subject, count: int) -> dict[str, str]:
    """Return the accuracy at each position, with the layer chosen on other problems, beside that of the words."""
    curriculum = Curriculum(counts=(0, 0, count, 0), seed=SEED)
    situations = [draw_situation(problem, curriculum) for problem in curriculum.tests["test"]]
    at_last_token = label_situations(situations, [], planner.chat)
    if at_last_token is None:
        raise InputError(f"{count} problems are too few to probe on.")
    line_end = planner.chat.spell("\n")
    at_line_end = replace(at_last_token, examples=[[*ids, *line_end] for ids in at_last_token.examples])
    accuracies = {}
    for position, data in {"last token": at_last_token, "line's end": at_line_end}.items():
        survey = probe_layers(planner, replace(data, labels={VALIDITY: data.labels[VALIDITY]}), pca=())
        hits = survey.hits[VALIDITY]
        accuracy = measure_accuracy(hits.at_chosen_layers(), hits.groups)
        accuracies[position] = f"{_format(accuracy)}, words {survey.results[f'probes/{VALIDITY}/control/words']:.2f}"
    return accuracies


def _format(accuracy: Accuracy) -> str:
    return f"{accuracy.value:.2f} ({accuracy.low:.2f} to {accuracy.high:.2f})"


if __name__ == "__main__":
    with plain_terminal():
        auto_cli(diagnose)
