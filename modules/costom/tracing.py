"""The bridge's answers for many read layers, from one pass of the encoder."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from torch import Tensor

from datamodules.tom import Scene
from datamodules.tom.batches import BridgeRows, Quiz
from modules.costom.agent import Agent
from modules.costom.answering import answer_quiz
from modules.costom.bridge import Bridge
from modules.costom.scoring import Answered

Route = tuple[int, int]  # the read layer and the write layer


def trace_routes(agent: Agent, scenes: Sequence[Scene], routes: Sequence[Route]) -> dict[Route, list[Answered]]:
    """Each route's answers: first to the questions with choices, and then to the others."""
    queries, found = agent.encode(scenes), defaultdict[Route, list[Answered]](list)
    with agent.running() as bridge:
        for closed in (True, False):
            own = list(filter(None, ([each for each in some if bool(each.options) == closed] for some in queries)))
            for start in range(0, len(own), agent.batch_size):
                quiz = agent.place(agent.packer.quiz(own[start:][: agent.batch_size]))
                for route, answers in zip(routes, _sweep(agent, bridge, quiz, routes), strict=True):
                    found[route] += answers
                agent.on_batch(min(len(own), start + agent.batch_size), len(own))
    return found


def _sweep(agent: Agent, bridge: Bridge, quiz: Quiz, routes: Sequence[Route]) -> list[list[Answered]]:
    batch, backbone = quiz.options or quiz.prompts, bridge.backbone
    assert batch is not None
    rows: BridgeRows = batch.rows
    reads, writes = map(set, zip(*routes, strict=True))
    with bridge.encoder(), backbone.taps.read(reads) as states:
        backbone.states(rows.encoder, max(reads))
    below: dict[int, Tensor] = {}
    if quiz.options:  # below the patch the decoder is the same on every route, but generation needs those keys cached
        with bridge.decoder(), backbone.taps.read(writes) as below:
            backbone.states(rows.decoder, max(writes))
    answers = []
    for read, write in routes:
        with backbone.taps.skip_to(write, below[write]) if below else nullcontext():
            answers.append(answer_quiz(replace(bridge, write_layer=write, states=states[read]), quiz, agent.chat))
    return answers
