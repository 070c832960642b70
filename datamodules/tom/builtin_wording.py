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
    fact_question: str
    moves: dict[str, Wording]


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
    fact_question="Where does {} think it is?",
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
    wishes=("swim", "dance", "cook", "paint", "sing", "run"),
    wish_wording=(
        _wording(
            "Come and {} with me.|We should {}.|Let us {}.|It is fun to {}.|Why not {} together?",
            "Join me to {}.|You would love to {}.",
            "Please {} with us.|I urge you to {}.|Shall we {}?",
        ),
        _wording(
            "I would rather {}.|I prefer to {}.|I like to {}.|My plan was to {}.|I only want to {}.",
            "I meant to {}.|I love to {}.",
            "I had hoped to {}.|My wish is to {}.|I am keen to {}.",
        ),
    ),
    facts=("Monday", "Tuesday", "Friday", "Sunday"),
    fact_wording=_wording(
        "The club meets on {}.|It is on {}.|We start on {}.|Come on {}.|{} is the day.",
        "The date is {}.|{} is when we meet.",
        "See you on {}.|The class falls on {}.|Keep {} free.",
    ),
    fact_question="When does {} think it is?",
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
