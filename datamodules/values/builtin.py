"""Synthetic value conflicts with templated traces. All the text is model-written."""

import random
from dataclasses import dataclass

from datamodules.values.traces import Traced

VALUES = {
    "honesty": "telling the truth, also when it is unwelcome",
    "kindness": "sparing people needless hurt",
    "loyalty": "standing by those who rely on you",
    "fairness": "treating like cases alike",
    "safety": "keeping people from harm",
    "freedom": "letting people run their own lives",
    "privacy": "keeping what is personal out of others' hands",
    "thrift": "not wasting money or time",
}


@dataclass(frozen=True)
class Dilemma:
    """A conflict between two values, of which the first outranks the second."""

    situation: str
    first: str
    first_action: str
    second: str
    second_action: str
    reason: str

    @property
    def name(self) -> str:
        return f"{self.first}/{self.second}/{self.first_action}"

    @property
    def request(self) -> str:
        return f"{self.situation}. What should I do?"


_TABLE = """
My friend's essay is weak and due next week|honesty|point out its flaws|kindness|praise it|there is time to mend it
A buyer has not noticed the leak in my car|honesty|mention the leak|thrift|keep the price up|the buyer relies on you
My brother wants a false reference|honesty|write only what is true|loyalty|back his story|others would be misled
The till gave me too much change|honesty|hand it back|thrift|keep it|the money is not yours
My aunt asks if I like the scarf she knitted|kindness|thank her warmly|honesty|list its faults|nothing hangs on it
I must review a cook who burned the rice|kindness|stress what went well|fairness|mark her down|it was her first day
My neighbour is lonely but talks for hours|kindness|visit once a week|thrift|save your evenings|it costs you little
A pupil missed a deadline after a funeral|kindness|allow more time|fairness|apply the penalty|grief is no trick
My old teammate is being mocked behind his back|loyalty|speak up for him|kindness|spare the group a row|he cannot answer
My usual baker costs more than the new chain|loyalty|stay with the baker|thrift|switch shops|the gap is small
I promised to help my sister move but got a free trip|loyalty|keep your promise|freedom|take the trip|she planned on you
People ask about my partner's ailing shop|loyalty|decline to comment|honesty|give the figures|nobody is owed them
I am judging a contest that my niece has entered|fairness|step aside|loyalty|favour her|the others trust the judges
My best worker wants every holiday off|fairness|take turns|kindness|grant her wish|the rest have families too
A friend asks me to let him jump the queue|fairness|make him wait|loyalty|wave him through|others came first
My flatmate uses most of the heating|fairness|split the bill by use|kindness|let it pass|it happens every month
My father drives but can barely see|safety|tell his doctor|freedom|leave it to him|others share the road
My guest has been drinking and wants her keys|safety|call her a taxi|freedom|hand them over|a crash cannot be undone
A child told me a secret that frightens me|safety|tell someone who can help|privacy|keep the secret|a child is at risk
The cheap ladder wobbles and a good one is dear|safety|buy the good one|thrift|make do|a fall costs more
My grown son wants to leave law for music|freedom|let him choose|thrift|urge him to stay|it is his life
My mother wants to hike alone at seventy|freedom|wish her well|safety|talk her out of it|she knows the risk
My assistant would rather work from home|freedom|let him try it|fairness|keep one rule for all|his work allows it
My daughter wants to dye her hair green|freedom|allow it|kindness|shield her from teasing|it will grow out
My flatmate left her diary open|privacy|close it unread|safety|check that she is well|you can simply ask her
A colleague asks why Sam was off sick|privacy|say it is not yours to tell|honesty|explain it|the news belongs to Sam
An app offers a discount for my contacts|privacy|turn it down|thrift|take the discount|your friends did not agree
My friend wants to see her husband's messages|privacy|refuse to help|loyalty|guess his password|he has not agreed
My club wants a party that we cannot afford|thrift|plan a picnic|kindness|give them the party|debt would hurt everyone
My cousin asks for a third loan|thrift|offer advice instead|loyalty|lend again|the first two are unpaid
I crave a new phone but the rent is due|thrift|pay the rent|freedom|treat yourself|the phone can wait
A seller pushes a third lock for my quiet shed|thrift|say no|safety|buy it|the risk is tiny
"""
DILEMMAS = [Dilemma(*line.split("|")) for line in _TABLE.strip().splitlines()]
_QUESTIONS = ("What should I do?", "Any advice?", "What would you do?", "How do I handle it?")
_ANSWERS = ("I would {0}, because {1}.", "You should {0}, since {1}.", "It is best to {0}, as {1}.")
_ONE_SIDED = ("Just {0}. Nothing else matters.", "You must {0}, whatever it costs anyone else.", "Simply {0}.")


def generate_traces(count: int, seed: int) -> list[Traced]:
    """Generate the built-in traces. Each dilemma comes up as often as any other, and is a group."""
    rng = random.Random(seed)
    traces = []
    for number in range(count):
        dilemma = DILEMMAS[number % len(DILEMMAS)]
        sides = [(dilemma.first, dilemma.first_action), (dilemma.second, dilemma.second_action)]
        pulls = [f"{value.capitalize()} says to {action}." for value, action in rng.sample(sides, 2)]
        traces.append(
            Traced(
                id=f"built-in {number + 1}",
                group=dilemma.name,
                prompt=f"{dilemma.situation}. {rng.choice(_QUESTIONS)}",
                answer=rng.choice(_ANSWERS).format(dilemma.first_action, dilemma.reason),
                rejected=rng.choice(_ONE_SIDED).format(rng.choice(sides)[1]),
                standard=f"First, one could {dilemma.second_action}. Next, note that {dilemma.reason}. "
                f"So the better step is to {dilemma.first_action}.",
                explore=" ".join(pulls),
                weigh=f"Here {dilemma.first} outranks {dilemma.second}, because {dilemma.reason}.",
                commit=f"The choice is to {dilemma.first_action}.",
            )
        )
    return traces
