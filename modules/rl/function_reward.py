"""A Python function as the reward, of glassfit's signature or of TRL's."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from datamodules.errors import InputError, setting
from datamodules.ppo import Prompt
from datamodules.text import Conversation, Example
from modules.importing import calling, import_function
from modules.rl.reward import Reward, request_text

_ARGUMENTS = {"prompts", "completions", "completion_ids"}


class FunctionReward(Reward):
    """Calls a function on a batch of replies. Its further arguments get the data's columns by name.

    With glassfit's signature, `function(prompts, completions, ...)`, both are lists of text. A function that TRL
    could call has TRL's signature: it is called by keyword, and gets lists of messages if the row is conversational by
    TRL's rule. Under either signature, annotating `completions` as `list[list[dict]]` asks for messages, and
    `list[str]` for text.
    """

    def __init__(self, function: str | Callable, flag: str) -> None:
        self.function = function if callable(function) else import_function(function, setting(flag))
        self.name = getattr(self.function, "__name__", "function")
        self.signature = inspect.signature(self.function)
        self.parameters = self.signature.parameters
        names = list(self.parameters)
        self.takes_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in self.parameters.values())
        only_keywords = self.takes_any_keyword and len(names) == 1
        takes_trl_keywords = self.takes_any_keyword and names[:2] == ["prompts", "completions"]
        self.has_trl_signature = (
            names[:1] == ["completions"] or "completion_ids" in names or only_keywords or takes_trl_keywords
        )

    def score(self, prompts: Sequence[Prompt], answers: Sequence[str], reply_ids: Sequence[list[int]]) -> list[float]:
        requests: list[Any] = [request_text(prompt.example) for prompt in prompts]
        completions: list[Any] = list(answers)
        if self._takes_messages(prompts[0]):
            requests = [_as_messages(prompt.example) for prompt in prompts]
            completions = [[{"role": "assistant", "content": answer}] for answer in answers]
        columns = _columns(prompts)
        keywords = dict(columns)
        positional = [requests, completions]
        if self.has_trl_signature:
            keywords |= {"prompts": requests, "completions": completions, "completion_ids": list(reply_ids)}
            positional = []
        if not self.takes_any_keyword:
            accepted = list(self.parameters)[len(positional) :]
            keywords = {name: values for name, values in keywords.items() if name in accepted}
        self._require_columns(positional, keywords, sorted(columns))
        with calling(f"The reward {self.name}"):
            rewards = self.function(*positional, **keywords)
            if inspect.iscoroutine(rewards):
                rewards = asyncio.run(rewards)
        try:
            return [float(reward) for reward, _ in zip(rewards, answers, strict=True)]
        except (TypeError, ValueError) as error:
            returned = f"for {len(answers)} replies it returned {repr(rewards)[:80]}"
            raise InputError(f"The reward {self.name} must return a number for each reply, but {returned}.") from error

    def _require_columns(self, positional: list[Any], keywords: dict[str, Any], columns: list[str]) -> None:
        try:
            self.signature.bind(*positional, **keywords)
        except TypeError as error:
            present = f"the columns {', '.join(columns)}" if columns else "no columns"
            raise InputError(f"The reward {self.name} cannot be called: {error}. The data has {present}.") from error

    def _takes_messages(self, prompt: Prompt) -> bool:
        parameter = self.parameters.get("completions")
        annotation = str(parameter.annotation).lower() if parameter else ""
        if "dict" in annotation:
            return True
        if "[str]" in annotation or not self.has_trl_signature:
            return False
        from trl.data_utils import is_conversational  # here, since importing it takes a second

        # TRL looks at any one of a row's columns, so each is shown to it alone.
        return any(is_conversational({name: cell}) for name, cell in prompt.columns.items() if cell)


def _columns(prompts: Sequence[Prompt]) -> dict[str, list[Any]]:
    """Return each of the data's columns for these prompts, with None where a row lacks it."""
    names = {name for prompt in prompts for name in (*prompt.columns, *prompt.column_names)} - _ARGUMENTS
    return {name: [prompt.columns.get(name) for prompt in prompts] for name in names}


def _as_messages(example: Example) -> list[dict[str, Any]]:
    if isinstance(example, Conversation):
        return [dict(message) for message in example.asked]
    return [{"role": "user", "content": example.opening}]
