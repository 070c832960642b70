"""The request that makes a model speak in a dialogue."""

from collections.abc import Sequence

from datamodules.tom.scene import Task

_GOALS = {"negotiate": "Negotiate a deal that suits you both.", "persuade": "Win {partner} over to your view."}


def ask_for_turn(speaker: str, partner: str, task: Task, wishes: Sequence[str] = (), known: Sequence[str] = ()) -> str:
    """Return the request for `speaker`'s next turn.

    Args:
        speaker: Who is to speak.
        partner: To whom.
        task: What they try to do.
        wishes: Their own priorities, from high to low.
        known: Statements about the partner's mental states.
    """
    wants = f" You want {', then '.join(wishes)}." if wishes else ""
    notes = f" What you can tell of {partner}: {'; '.join(known)}." if known else ""
    return f"You are {speaker}.{wants}{notes} {_GOALS[task].format(partner=partner)} What do you say next?"
