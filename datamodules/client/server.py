"""Requests to one OpenAI-compatible server, in the form that it turns out to accept."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from datamodules.client.replies import Reply, Unusable
from datamodules.errors import InputError

# Fields that some servers refuse. The first two are tried without even if the error does not name them.
_OPTIONAL_FIELDS = ("response_format", "seed", "max_tokens", "temperature", "stop")
_FAULTS_OF_A_REQUEST = (400, 413, 422)
_log = logging.getLogger(__name__)


class Rejected(Unusable):
    """The server refuses this request, as for its length or its subject. Another sample would fare no better."""

    def __init__(self, status: int, explanation: str) -> None:
        super().__init__(f"http_{status}")
        self.explanation = explanation


class Server:
    """The connection to one OpenAI-compatible server, with retries. It is safe to use from several threads.

    Args:
        url: The API's root.
        key_variable: The environment variable that holds the API key.
        timeout: Seconds to wait for a reply to begin, and then for its end.
        retries: After a rate limit, a server's error, a time-out or a body that is no reply.
        count: Called with the name of each event to tally.
    """

    def __init__(self, url: str, key_variable: str, timeout: float, retries: int, count: Callable[[str], None]) -> None:
        self.url = url
        self.timeout = timeout
        self.retries = retries
        self._count = count
        self._key = os.environ.get(key_variable, "").strip()
        self.halted = threading.Event()  # while it is set, no request starts
        self._accepted = frozenset[str]()  # fields of requests that were answered
        self._refused = frozenset[str]()
        self.last_rejection: str | None = None  # the server's explanation
        self._said: set[str] = set()
        self._lock = threading.Lock()

    def complete(self, request: dict[str, Any]) -> Reply:
        """Send a request. A field is given up for good only once leaving it out has turned a refusal into a reply."""
        refused = self._refused
        last_suspect = frozenset[str]()
        while True:
            sent = _without(request, refused)
            try:
                reply = self._send(sent)
                break
            except Rejected as rejection:
                if not (suspect := self._suspect(sent, rejection.explanation)):
                    self.last_rejection = rejection.explanation
                    self._say(f"The server refused an item, which counts as {rejection}: {rejection.explanation:.300}")
                    raise
                last_suspect = frozenset({suspect})
                refused |= last_suspect
        with self._lock:
            self._refused |= last_suspect  # the earlier ones may be innocent, so the next request tries them
            self._accepted |= sent.keys()
        for field in last_suspect & {"seed", "temperature"}:
            self._say(f"The server at {self.url} does not take a {field}, so its own applies.")
        if "stop" in refused:
            before_stop, *after = re.split("|".join(map(re.escape, request["stop"])), reply.text, maxsplit=1)
            reply = Reply(before_stop) if after else reply
        return replace(reply, text=self._hide_key(reply.text))

    @property
    def rejects_everything(self) -> bool:
        """Whether the server has rejected every request, which points to a setting such as the model's name."""
        return self.last_rejection is not None and not self._accepted

    def failure(self, cause: str) -> InputError:
        fix = "The replies so far are cached, so the same command resumes"
        return InputError(f"The server at {self.url} failed: {cause[:300].rstrip('.')}. {fix}.")

    def _suspect(self, sent: dict[str, Any], explanation: str) -> str | None:
        """Return a field that may have caused a rejection."""
        untried = [field for field in _OPTIONAL_FIELDS if field in sent and field not in self._accepted]
        named = [field for field in untried if re.search(rf"\b{field}\b", explanation)]
        if "max_tokens" in named and not re.search("max_completion_tokens|support", explanation):
            named.remove("max_tokens")  # the error is about this prompt's length
        return next(iter(named + [field for field in untried if field in _OPTIONAL_FIELDS[:2]]), None)

    def _send(self, request: dict[str, Any]) -> Reply:
        import openai  # slow to import

        for _ in range(self.retries + 1):  # the library retries until a reply begins, but not what goes wrong after
            if self.halted.is_set():
                raise InputError("The job has stopped.")
            self._count("requests")
            try:
                with self._api.chat.completions.with_streaming_response.create(**request) as response:
                    return Reply.from_body(self._read_in_time(response))
            except openai.OpenAIError as error:
                status = getattr(error, "status_code", 0)
                body = getattr(error, "body", None)
                explanation = self._hide_key(" ".join((f"HTTP {status}, {body}" if body else str(error)).split()))
                lacks_schemas = status >= 500 and re.search("response_format|json_schema", explanation)
                if status in _FAULTS_OF_A_REQUEST or (lacks_schemas and "response_format" in request):
                    raise Rejected(status, explanation) from None
                raise self.failure(explanation) from None
            except OSError as error:
                cause = str(error)
                self._count("unusable/unfinished_body")
            except ValueError:
                cause = "its replies are not chat completions"
                self._count("unusable/malformed_body")
        raise self.failure(cause)

    def _read_in_time(self, response: Any) -> bytes:
        """Read a response's body within the time-out.

        The library's time-out starts anew with each byte, so a body that drips would never meet it.
        """
        deadline = time.monotonic() + self.timeout
        body = bytearray()
        try:
            for chunk in response.iter_bytes():
                body += chunk
                if time.monotonic() > deadline:
                    break
            else:
                return bytes(body)
        except Exception as error:  # of whichever HTTP library this version of openai uses
            raise ConnectionError(f"its reply broke off ({error})") from error
        raise TimeoutError(f"its reply timed out, unfinished after {self.timeout:g} seconds")

    def _say(self, line: str) -> None:
        """Log a line once. Of lines that differ only after their colon, log the first."""
        with self._lock:
            if (topic := line.partition(": ")[0]) not in self._said:
                self._said.add(topic)
                _log.warning(line)

    def _hide_key(self, text: str) -> str:
        """Remove the API key from a text, since some servers quote it.

        A short key is a local server's stand-in, and may be a common word.
        """
        return text.replace(self._key, "[key]") if len(self._key) > 7 else text

    @cached_property
    def _api(self) -> Any:
        import openai

        key = self._key or "none"
        return openai.OpenAI(base_url=self.url, api_key=key, timeout=self.timeout, max_retries=self.retries)


def _without(request: dict[str, Any], refused: frozenset[str]) -> dict[str, Any]:
    kept = {field: value for field, value in request.items() if field not in refused}
    if "max_tokens" in refused:  # OpenAI's reasoning models know it by another name
        kept["max_completion_tokens"] = request["max_tokens"]
    return kept
