"""BigToM's (Gandhi et al.) forward beliefs: stories in which someone does or does not notice a change."""

from pathlib import Path

from datamodules.beliefs.templates import Template, read_bigtom
from datamodules.records import Files
from datamodules.tom.scene import Question, Scene


def read_bigtom_scenes(files: Files, path: Path | None) -> list[Scene]:
    """Read each template as a conversation of two stories, one with a true belief and one with a false belief.

    The stories do not state the initial belief. A template's name is its row's number, from 0.
    """
    templates = read_bigtom(files, str(path) if path else None)
    return [
        _scene(str(number), template, aware) for number, template in enumerate(templates) for aware in (False, True)
    ]


def _scene(name: str, template: Template, aware: bool) -> Scene:
    story, text, right, wrong = template.condition("forward_belief", aware)
    question = Question(text, right, tuple(sorted((right, wrong))), "belief", false_belief=not aware, pair="belief")
    return Scene(name, (story,), (question,), template.place)
