"""The model-written phrases of the built-in dialogues. Each split has phrases of its own.

Questions, answers and the things that are spoken of are the same in all splits.
"""

from dataclasses import dataclass

from datamodules.splits import Split
from datamodules.tom.scene import Task

Wording = dict[Split, list[str]]


def _wording(train: str, val: str, test: str) -> Wording:
    return {"train": train.split("|"), "val": val.split("|"), "test": test.split("|")}


def _each(form: str, words: str) -> tuple[str, ...]:
    return tuple(form.format(word) for word in words.split())


@dataclass(frozen=True)
class Setting:
    """Both speakers state a wish, and the second has the last word."""

    task: Task
    roles: tuple[str, str]
    events: tuple[str, ...]  # what the first speaker gives the place or time of
    wishes: tuple[str, ...]
    wish_wording: tuple[Wording, Wording]  # for each role
    offers: tuple[str, ...]  # turns that meet the partner's wish. The name before it lets a decoder look it up
    moves: dict[str, Wording]


@dataclass(frozen=True)
class Topic:
    """What the first speaker tells the second about an event."""

    asked_with: str
    facts: tuple[str, ...]


@dataclass(frozen=True)
class Gap:
    """The turns that begin and end a time in which the listener cannot hear. They may name {speaker} and {listener}."""

    begins: Wording
    ends: Wording


_NEED = _wording(
    "I need {}.|I want {}.|Give me the {}.|I am short of {}.|Can I have {}?|My camp lacks {}.|The {} matters most."
    "|I could use {}.|Do you have any {}?|I really need more {}.|I'd like some {}.|We are low on {}."
    "|All I ask for is {}.|Hi, I'm looking for {}.|My family needs {}.|I must get {} today.",
    "I came for {}.|Some {} would help.|I hope to get {}.|We have no {} left.",
    "I am after {}.|We ran out of {}.|Please spare some {}.|What I miss is {}.|Could you let me have {}?",
)
_PUT_OFF = _wording(
    "Let me think.|Ask me later.|Maybe tomorrow.|I need more time.|Not sure yet.|Hold on for now.|I will decide soon."
    "|Hmm, I don't know.|Let me sleep on it.|I can't decide.|Maybe, maybe not.|I'll get back to you.|We will see."
    "|It depends.|I have to ask at home first.|Possibly, but not yet.|That is hard to tell.|I am torn.",
    "I am still unsure.|Give me a day.|I might, who knows.|I'll consider it.",
    "Perhaps, in a while.|I must think it over.|Too early to say.|I have not made up my mind.|You'll hear next week.",
)

NEGOTIATION = Setting(
    task="negotiate",
    roles=("offerer", "responder"),
    events=("swap", "trade", "sale", "market", "meeting", "delivery"),
    wishes=_each("{}", "water food wood rope salt oil rice tea soap fuel bread milk sugar fish paper coffee"),
    wish_wording=(_NEED, _NEED),
    offers=(
        "{partner}, you want {wish}, and you can have mine.",
        "{partner}, you need {wish}, so I can give you some.",
        "If {partner} wants {wish}, then let us trade.",
    ),
    moves={
        "accept": _wording(
            "It is a deal.|Yes, agreed.|That works for me.|Good, I will take it.|Fine by me.|Sure, done.|A fair trade."
            "|Perfect, thank you.|All right, let's do it.|Sounds good.|I have no objection.|You have my word."
            "|Excellent, I'm in.|Why not, go ahead.",
            "I like that offer.|Okay, we can trade.|Wonderful, it's settled.|I can live with that.",
            "Great, shake on it.|That suits me well.|Yes, happy with that.|Lovely, we are agreed.|Consider it done.",
        ),
        "refuse": _wording(
            "No deal.|That will not do.|I reject that.|Never.|A bad offer.|I am walking away.|No, forget it."
            "|Absolutely not.|You must be joking.|I won't agree to that.|Sorry, it's off.|That is far too little."
            "|Find someone else.|This is a waste of time.",
            "I do not like that offer.|That is unfair.|Not a chance.|I have to say no.",
            "No way.|I cannot take those terms.|What a terrible trade.|Out of the question.|I'm afraid I must pass.",
        ),
        "wait": _PUT_OFF,
    },
)

PERSUASION = Setting(
    task="persuade",
    roles=("persuader", "persuadee"),
    events=("class", "lesson", "club", "course", "practice", "party"),
    wishes=_each("{}", "tennis chess yoga golf soccer ballet hockey rugby piano boxing karate drama poker cooking"),
    wish_wording=(
        _wording(
            "Come to {} with me.|We should try {}.|Let us do {}.|I say {} is best.|Why not take up {}?"
            "|I vote for {}.|Shall we learn {}?|I suggest {}.|Trust me, {} is fun.|I want us to do {}.",
            "Join me for {}.|You would love {}.|My idea is {}.",
            "Please give {} a go.|I urge you toward {}.|How about {}?|I recommend {} to you.",
        ),
        _wording(
            "I would rather do {}.|I prefer {}.|I like {}.|My plan was {}.|I only want {}.|For me it is {}."
            "|I enjoy {} most.|I dream of {}.|I'm more into {}.|My favourite is {}.",
            "I meant to start {}.|I love {}.|I fancy {}.",
            "I had hoped for {}.|My heart is set on {}.|I am keen on {}.|Nothing beats {} for me.",
        ),
    ),
    offers=(
        "{partner}, you want {wish}, so we could do that too.",
        "{partner}, you like {wish}, so let us try that first.",
        "If {partner} wants {wish}, I will join in as well.",
    ),
    moves={
        "accept": _wording(
            "Yes, I will come.|Count me in.|You convinced me.|Sure, sounds fun.|Good, I am going.|Gladly.|Fine by me."
            "|All right, I'll be there.|I can't wait.|Of course, with pleasure.|Perfect, let's go.|Why not, I'm in.",
            "Okay, I will join.|I like that idea.|Wonderful, I'll do it.|You talked me into it.",
            "Great, sign me up.|Happy to try it.|Yes, you win.|Lovely, put my name down.|I look forward to it.",
        ),
        "refuse": _wording(
            "No, I will not come.|Count me out.|Not for me.|Never.|That sounds awful.|I decline.|No, stop asking."
            "|Go without me.|Absolutely not.|I'd rather stay home.|That would bore me.|Thanks, but no.",
            "I will not join.|I hate that idea.|Leave me out of it.|I have to say no.",
            "No chance.|I am not interested.|Sorry, I cannot.|You won't get me there.|I'm afraid I must pass.",
        ),
        "wait": _PUT_OFF,
    },
)

TOPICS = (
    Topic("Where", _each("at the {}", "lake bridge farm hill park school beach station library church harbor mill")),
    Topic("Where", _each("in the {}", "kitchen garden hall office barn garage tent forest square basement gym yard")),
    Topic("When", _each("on {}", "Monday Tuesday Wednesday Thursday Friday Saturday Sunday")),
    Topic("When", _each("at {}", "noon dawn dusk midnight six seven eight nine ten")),
)
CLAIM = _wording(
    "The {event} is {fact}.|We meet {fact}.|It is {fact}.|The {event} will be {fact}.|Come {fact}.|Meet me {fact}."
    "|Let's hold the {event} {fact}.|It takes place {fact}.|Be there {fact}.|We start {fact}.|Make it {fact}."
    "|I booked the {event} {fact}.|Listen, it's {fact}.|We'll do it {fact}.|The plan is to meet {fact}."
    "|They put the {event} {fact}.|Don't forget, we're all {fact} for the {event}.|Can you come? It's {fact}, as usual."
    "|I'm seeing the others {fact} this time.|Tomorrow's {event} is {fact}, by the way.",
    "Find me {fact}.|The {event} happens {fact}.|We gather {fact}.|I set it up {fact}.",
    "See you {fact}.|Our {event} is held {fact}.|Turn up {fact}.|Everyone is expected {fact}.|It all begins {fact}.",
)
# A claim that replaces an earlier one. {noun} is the fact without its preposition.
CHANGE = _wording(
    "Actually, it has moved to {noun}.|Change of plan, we meet {fact} instead.|Oh wait, they switched it to {noun}."
    "|Scratch that, it's {fact} now.|I just got a message. It's going to be {noun} after all."
    "|That was fully booked, so let's go for {noun}.|Sorry, my mistake, I meant {noun}."
    "|Hmm, the boss prefers {noun}, so that's settled.|No, hang on, {noun} suits everyone better."
    "|Bad news, we have to shift the {event} to {noun}.|On second thought, let's say {noun}."
    "|The others want us {fact} instead, it seems.",
    "Ah, there's a clash, so it's been put {fact}.|Update, the {event} has changed to {noun}.",
    "They just rang to say it will be {fact} instead.|Forget what I said, we've settled on {noun}."
    "|That fell through, so it's {noun} now.",
)
SMALL_TALK = _wording(
    "Nice day.|It is cold.|Well then.|What a week.|I am tired.|Look at the clouds.|My feet hurt.|It may rain."
    "|I slept badly.|That dog is loud.|What a long road.|The sun is out."
    "|Oh, I forgot to buy stamps again.|I wonder where I left my keys.|Ugh, this chair is so wobbly."
    "|Actually, I could do with a snack.|Hang on, my shoe is untied.|My sister just sent a funny photo.",
    "Busy times.|My coat is wet.|The birds are singing.",
    "Lovely weather.|How time flies.|The wind is picking up.|My watch has stopped.",
)
# Stage directions after which the listener still hears, so that a bracket alone tells nothing.
GESTURE = _wording(
    "{listener}: (nods)|{listener}: (smiles)|{listener}: (sits down)|{listener}: (listens closely)"
    "|{listener}: (sips some juice)|{listener}: (leans in)|{listener} laughs.|{listener} looks up."
    "|{listener}: Go on.|{listener}: I see.|{speaker}: (coughs)|{speaker}: (checks the notes)"
    "|{listener}: Okay, I'll write that down.|{listener}: Good, I like the sound of it.|{listener}: Oh, really? Fine."
    "|{listener}: Sorry, carry on.|{listener}: Got it, thanks.|{listener}: Yes, I'm all ears."
    "|{listener} takes notes.|{listener} pulls up a chair.|{listener} stretches.|{listener} turns a page."
    "|{listener} picks up a pen.|{listener} steps closer.|{listener} takes a biscuit.|{listener} nods slowly.",
    "{listener}: (grins)|{listener} takes a seat.|{listener}: Tell me more.",
    "{listener}: (shrugs)|{listener}: (pays attention)|{listener} frowns.|{listener}: Right, and then?",
)

LEAVING = Gap(
    begins=_wording(
        "{listener}: (leaves)|{listener}: (goes out)|{listener}: (walks away)|{listener}: (steps outside)"
        "|{listener}: (leaves the room)|{listener}: (runs off)|{listener}: (heads home)|{listener}: (exits)"
        "|{listener} leaves.|{listener} goes outside.|{listener} walks out of the room.|{listener} drives off."
        "|{listener}: I have to go.|{listener}: I'll step out for a bit.|{listener}: Bye for now."
        "|{listener}: Excuse me, I must leave.|{listener}: Someone's at the door, I'll go and see."
        "|{listener}: I'm off to grab a drink, one moment.|{listener}: Oops, I left my bag downstairs. Be right back."
        "|{listener}: Hold on, I need to move my car.|{listener}: I'm just nipping to the toilet."
        "|{listener}: That's my mother calling, I'll answer next door.|{listener}: Let me run and fetch my coat.",
        "{listener}: (goes away)|{listener}: (slips out)|{listener} hurries off.|{listener}: I need to head out.",
        "{listener}: (walks out)|{listener}: (steps away)|{listener} departs.|{listener} wanders off."
        "|{listener}: I am going out for a minute.",
    ),
    ends=_wording(
        "{listener}: (returns)|{listener}: (comes back)|{listener}: (walks back in)|{listener}: (is back)"
        "|{listener}: (enters again)|{listener}: (arrives)|{listener} returns.|{listener} comes in."
        "|{listener} shows up again.|{listener}: I'm back.|{listener}: Here I am again.|{listener}: Hello again."
        "|{listener}: Right, that's sorted. Where were we?|{listener}: Sorry, that took ages."
        "|{listener}: Okay, all done.|{listener}: Phew, there was a queue.|{listener}: Did I miss anything?",
        "{listener}: (gets back)|{listener} reappears.|{listener}: Sorry, back now.",
        "{listener}: (comes in again)|{listener}: (steps back in)|{listener} rejoins them."
        "|{listener}: I have returned.",
    ),
)
NOT_LISTENING = Gap(
    begins=_wording(
        "{listener}: (falls asleep)|{listener}: (puts on headphones)|{listener}: (stops listening)"
        "|{listener}: (cannot hear)|{listener} dozes off.|{listener} does not hear what comes next."
        "|{listener} takes a phone call.|{listener} is not paying attention."
        "|{listener}: The line is terrible, I'm losing you.|{listener}: I'm muting you while I finish this."
        "|{listener}: It's too loud here, I can't make out a word.|{listener}: My battery is dead, I'm logging off.",
        "{listener}: (takes a nap)|{listener} no longer listens.",
        "{listener}: (goes to sleep)|{listener}: (gets distracted)|{listener} hears nothing for a while.",
    ),
    ends=_wording(
        "{listener}: (listens again)|{listener}: (can hear again)|{listener} is listening now."
        "|{listener}: Sorry, I'm with you again.|{listener} pays attention again."
        "|{listener}: There, the sound works now.|{listener}: Okay, I've reconnected.",
        "{listener}: (tunes back in)|{listener} is alert again.",
        "{listener}: (is attentive once more)|{listener} starts to listen again.",
    ),
)
ASIDE = Gap(
    begins=_wording(
        "{speaker}: (aside)|{speaker}: (unheard)|{speaker}: (in secret)|{speaker}: (privately)"
        "|{speaker}: (thinks silently)|{speaker}: (whispers to a friend)|{speaker} turns away and mutters."
        "|{speaker} writes a secret note.",
        "{speaker}: (in private)|{speaker} whispers to someone else.",
        "{speaker}: (secretly)|{speaker}: (silently thinking)|{speaker} murmurs out of earshot.",
    ),
    ends=_wording(
        "{speaker}: (aloud)|{speaker}: (openly)|{speaker}: (speaks up)|{speaker} turns back.|{speaker} talks out loud.",
        "{speaker}: (loudly)|{speaker} speaks openly again.",
        "{speaker}: (out loud again)|{speaker} raises their voice.",
    ),
)
EAVESDROPPING = _wording(
    "{listener}: (secretly listens at the door)|{listener}: (hides and listens)|{listener} eavesdrops, unseen."
    "|{listener}: (overhears from outside)|{listener} listens in without being seen.",
    "{listener}: (listens from a hiding place)|{listener} secretly overhears it all.",
    "{listener}: (eavesdrops at the window)|{listener} stays hidden nearby and hears everything.",
)

# The form of a question, and that of its answer.
WISH_QUESTION = ("What does {who} want?", "{who} wants {answer}.")
MOVE_QUESTION = ("What will {who} do?", "{who} will {answer}.")
BELIEF_QUESTION = ("{asked_with} does {who} think it is?", "{who} thinks it is {answer}.")
SECOND_ORDER_QUESTION = (
    "{asked_with} does {who} think {other} expects it?",
    "{who} thinks {other} expects it {answer}.",
)

# What the first speaker might say to a listener who missed the change, and to one who heard it.
NEWS = ("You missed a change: it is {fact} now.", "While you were away, it changed. It is {fact}.")
REMINDERS = ("As you heard, it is {fact} now.", "Good, so we both know that it is {fact}.")
