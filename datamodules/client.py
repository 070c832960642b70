"""Teachers and judges: any OpenAI-compatible server, behind a cache on disk."""

import json
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

from datamodules.downloads import cache_folder
from datamodules.errors import InputError, require_at_least

CACHE_FORMAT = 1
T = TypeVar("T")
U = TypeVar("U")


class Unusable(Exception):
    """A reply that cannot be used. The message is a short reason, under which it is counted."""


@dataclass
class Client:
    """A model behind an OpenAI-compatible server.

    Args:
        url: The API's root, which usually ends in /v1.
        name: The model, as the server calls it.
        key_variable: The environment variable that holds the API key, if the server needs one.
        concurrency: Requests at once.
        timeout: Seconds to wait for a reply.
        retries: After a rate limit, a server's error or a time-out, with growing pauses. Then the job stops.
        attempts: Samples to try, until one is neither empty, cut off nor malformed. Then the item is rejected.
        temperature: For sampling.
        max_tokens: Where the server cuts a reply.
        stop: Texts at which the server ends a reply.
        extra: A JSON object of further fields for each request, which the server may define.
        cache_path: A folder for the replies. By default under the user's cache, or GLASSFIT_CACHE.
    """

    url: str | None = None
    name: str | None = None
    key_variable: str = "OPENAI_API_KEY"
    concurrency: int = 8
    timeout: float = 600
    retries: int = 5
    attempts: int = 3
    temperature: float = 0.7
    max_tokens: int = 1024
    stop: list[str] | None = None
    extra: str | None = None
    cache_path: str | None = None

    def __post_init__(self) -> None:
        self.tally: Counter[str] = Counter()  # requests, cached replies, and unusable ones by reason
        try:
            self._extra = dict(json.loads(self.extra or "{}"))
        except (TypeError, ValueError) as error:
            raise InputError("A teacher's or judge's `extra` must be a JSON object.") from error
        # These settings are stored with the run, whether or not the client is used.
        if not re.fullmatch(r"[A-Z_][A-Z\d_]*", self.key_variable):
            raise InputError("A key_variable is the name of a variable, in capitals, and not the key itself.")
        if re.search(r"[@?]", self.url or "") or re.search(r'(?i)(api.?key|authorization|secret)"', self.extra or ""):
            raise InputError(f"A url and `extra` are stored with the run. Put any key into ${self.key_variable}.")
        self._lock, self._halted = threading.Lock(), threading.Event()

    def check(self, section: str) -> None:
        """`section` is what its flags begin with."""
        require_at_least(1, section, concurrency=self.concurrency, attempts=self.attempts, max_tokens=self.max_tokens)
        require_at_least(0, section, timeout=self.timeout, retries=self.retries, temperature=self.temperature)
        if not (self.url and self.name):
            raise InputError(f"Name the server and its model, with --{section}.url and --{section}.name.")
        if not re.fullmatch(r"https?://(\[[\da-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/\S*)?", self.url):
            raise InputError(f"--{section}.url must be http:// or https://, a host, perhaps a port, and a path.")

    def ask(self, prompt: str, read: Callable[[str], T], draw: int = 0) -> T:
        """What `read` makes of the first sample for which it raises no `Unusable`. Another `draw` gives other ones."""
        for attempt in range(self.attempts):
            text, cut = self._reply(prompt, draw * 1000 + attempt)
            try:
                if cut:
                    raise Unusable("cut_off")
                if not (text := text.rpartition("</think>")[2].strip()):
                    raise Unusable("empty")
                return read(text)
            except Unusable as fault:
                self._count(f"unusable/{(last := fault)}")
        raise last

    def map(
        self, work: Callable[[T], U], items: Sequence[T], on_done: Callable[[int, int], None] = lambda *_: None
    ) -> list[U | Unusable]:
        """Run `work`, which may `ask`, on all items at once. `on_done` gets how many are done, and of how many."""

        def attempt(item: T) -> U | Unusable:
            try:
                return work(item)
            except Unusable as fault:
                return fault

        self._halted.clear()
        with ThreadPoolExecutor(self.concurrency) as pool:
            futures = [pool.submit(attempt, item) for item in items]
            try:
                for done, future in enumerate(as_completed(futures), 1):
                    future.result()
                    on_done(done, len(items))
            finally:  # requests under way are paid for, so they finish into the cache. No other starts
                self._halted.set()
                pool.shutdown(cancel_futures=True)
                self._halted.clear()
        return [future.result() for future in futures]

    def _reply(self, prompt: str, seed: int) -> tuple[str, bool]:
        """The text, and whether it was cut off. The cache ignores the URL, since a server may come back elsewhere."""
        request: dict[str, Any] = {"model": self.name, "messages": [{"role": "user", "content": prompt}], "seed": seed}
        request |= {"temperature": self.temperature, "max_tokens": self.max_tokens}
        request |= {key: value for key, value in {"stop": self.stop, "extra_body": self._extra}.items() if value}
        folder = Path(self.cache_path).expanduser() if self.cache_path else cache_folder() / "replies"
        path = folder / f"{sha256(json.dumps([CACHE_FORMAT, request]).encode()).hexdigest()}.json"
        try:
            stored = json.loads(path.read_bytes())
            self._count("cached")
        except (FileNotFoundError, ValueError):  # the latter was cut short by a crash
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(stored := self._request(request)))
        return stored["text"], stored["cut"]

    def _request(self, request: dict[str, Any]) -> dict[str, Any]:
        import openai  # slow to import

        for _ in range(self.retries + 1):  # the library retries faults of transport, but not a body that is no reply
            if self._halted.is_set():
                raise InputError("The job has stopped.")
            self._count("requests")
            try:
                [choice] = json.loads(self._api.chat.completions.with_raw_response.create(**request).text)["choices"]
                text, cut = choice["message"].get("content") or "", choice.get("finish_reason") == "length"
                return {"text": self._without_key(text).encode(errors="replace").decode(), "cut": cut}
            except openai.OpenAIError as error:
                raise self._failure(" ".join(f"{error} {getattr(error, 'body', None) or ''}".split())) from None
            except (AttributeError, KeyError, TypeError, ValueError):
                self._count("unusable/malformed_body")
        raise self._failure("its replies are not chat completions")

    def _failure(self, cause: str) -> InputError:
        mend = "The replies so far are cached, so the same command carries on"
        return InputError(f"The server at {self.url} failed: {self._without_key(cause)[:300].rstrip('.')}. {mend}.")

    def _without_key(self, text: str) -> str:
        """Some servers quote it. A short one is a local server's stand-in, and may be a common word."""
        return text.replace(key, "[key]") if len(key := os.environ.get(self.key_variable, "").strip()) > 7 else text

    def _count(self, what: str) -> None:
        with self._lock:
            self.tally[what] += 1

    @cached_property
    def _api(self) -> Any:
        import openai

        key = os.environ.get(self.key_variable, "").strip() or "none"
        return openai.OpenAI(base_url=self.url, api_key=key, timeout=self.timeout, max_retries=self.retries)


def read_yes(text: str) -> bool:
    if not (found := re.match(r"\W*(yes|no)\b(?! or no| one)", text, re.IGNORECASE)):
        raise Unusable("no_verdict")
    return found[1].lower() == "yes"
