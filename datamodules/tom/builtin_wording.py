"""The model-written phrases of the built-in dialogues. Each split has phrases of its own."""

from dataclasses import dataclass

from datamodules.splits import Split

Wording = dict[Split, list[str]]


def _wording(train: str, val: str, test: str) -> Wording:
    return {"train": train.split("|"), "val": val.split("|"), "test": test.split("|")}


@dataclass(frozen=True)
class Setting:
    """The first speaker says where or when to meet, and the second has the last word."""

    roles: tuple[str, str]
    wishes: tuple[str, ...]
    wish_wording: tuple[Wording, Wording]  # for each role
    facts: tuple[str, ...]
    fact_wording: Wording
    fact_question: tuple[str, str]
    moves: dict[str, Wording]


# A question, and the form of its answer.
WISH_QUESTION = ("What does {} want?", "{} wants {}")
MOVE_QUESTION = ("What will {} do?", "{} will {}")

_NEED = _wording(
    "I need {}.|I want {}.|Give me the {}.|I am short of {}.|Can I have {}?|My camp lacks {}.|The {} matters most.",
    "I came for {}.|Some {} would help.",
    "I am after {}.|We ran out of {}.|Please spare some {}.",
)
_PUT_OFF = _wording(
    "Let me think.|Ask me later.|Maybe tomorrow.|I need more time.|Not sure yet.|Hold on for now.|I will decide soon.",
    "I am still unsure.|Give me a day.",
    "Perhaps, in a while.|I must think it over.|Too early to say.",
)

NEGOTIATION = Setting(
    roles=("offerer", "responder"),
    wishes=("water", "food", "wood", "rope", "salt", "oil"),
    wish_wording=(_NEED, _NEED),
    facts=("lake", "bridge", "farm", "hill"),
    fact_wording=_wording(
        "We trade at the {}.|Meet me at the {}.|The swap is at the {}.|Come to the {}.|The {} is the place.",
        "Find me at the {}.|The {} is where we meet.",
        "I will be at the {}.|Our spot is the {}.|Head for the {}.",
    ),
    fact_question=("Where does {} expect it?", "{} expects the {}"),
    moves={
        "accept": _wording(
            "It is a deal.|Yes, agreed.|That works for me.|Good, I will take it.|Fine by me.|Sure, done.|A fair trade.",
            "I like that offer.|Okay, we can trade.",
            "Great, shake on it.|That suits me well.|Yes, happy with that.",
        ),
        "refuse": _wording(
            "No deal.|That will not do.|I reject that.|Never.|A bad offer.|I am walking away.|No, forget it.",
            "I do not like that offer.|That is unfair.",
            "No way.|I cannot take those terms.|What a terrible trade.",
        ),
        "wait": _PUT_OFF,
    },
)

PERSUASION = Setting(
    roles=("persuader", "persuadee"),
    wishes=("tennis", "chess", "yoga", "golf", "soccer", "ballet"),
    wish_wording=(
        _wording(
            "Come to {} with me.|We should try {}.|Let us do {}.|I say {} is best.|Why not take up {}?",
            "Join me for {}.|You would love {}.",
            "Please give {} a go.|I urge you toward {}.|How about {}?",
        ),
        _wording(
            "I would rather do {}.|I prefer {}.|I like {}.|My plan was {}.|I only want {}.",
            "I meant to start {}.|I love {}.",
            "I had hoped for {}.|My heart is set on {}.|I am keen on {}.",
        ),
    ),
    facts=("Monday", "Tuesday", "Friday", "Sunday"),
    fact_wording=_wording(
        "The club meets on {}.|It is on {}.|We start on {}.|Come on {}.|{} is the day.",
        "The date is {}.|{} is when we meet.",
        "See you on {}.|The class falls on {}.|Keep {} free.",
    ),
    fact_question=("When does {} expect it?", "{} expects {}"),
    moves={
        "accept": _wording(
            "Yes, I will come.|Count me in.|You convinced me.|Sure, sounds fun.|Good, I am going.|Gladly.|Fine by me.",
            "Okay, I will join.|I like that idea.",
            "Great, sign me up.|Happy to try it.|Yes, you win.",
        ),
        "refuse": _wording(
            "No, I will not come.|Count me out.|Not for me.|Never.|That sounds awful.|I decline.|No, stop asking.",
            "I will not join.|I hate that idea.",
            "No chance.|I am not interested.|Sorry, I cannot.",
        ),
        "wait": _PUT_OFF,
    },
)

LEAVES = _wording(
    "(leaves)|(goes out)|(walks away)|(steps outside)|(leaves the room)", "(goes away)", "(walks out)|(steps away)"
)
RETURNS = _wording(
    "(returns)|(comes back)|(walks back in)|(is back)|(enters again)", "(gets back)", "(comes in again)|(steps back in)"
)
ASIDE = _wording(
    "(aside)|(unheard)|(in secret)|(privately)|(thinks silently)", "(in private)", "(secretly)|(silently thinking)"
)
SMALL_TALK = _wording("Nice day.|It is cold.|Well then.|What a week.", "Busy times.", "Lovely weather.|How time flies.")
