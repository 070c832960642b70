"""Asking a teacher or a judge, until its reply is usable."""

import json
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from datamodules.client.cache import ReplyCache
from datamodules.client.replies import Unusable
from datamodules.client.server import Rejected, Server
from datamodules.client.verdicts import VerdictReader
from datamodules.downloads import cache_folder
from datamodules.errors import InputError, require_at_least

T = TypeVar("T")
U = TypeVar("U")


@dataclass
class Client:
    """A model behind an OpenAI-compatible server.

    Args:
        url: The API's root, which usually ends in /v1.
        name: The model, as the server calls it.
        key_variable: The environment variable that holds the API key, if the server needs one.
        concurrency: Requests at once.
        timeout: Seconds to wait for a reply to begin, and then for its end.
        retries: After a rate limit, a server's error or a time-out, with growing pauses. Then the job stops.
        attempts: Samples to try, until one is neither empty, cut off nor malformed. Then the item is rejected.
        temperature: For sampling.
        max_tokens: Where the server cuts a reply.
        stop: Texts at which the server ends a reply.
        extra: A JSON object of further fields for each request, which the server may define.
        cache_path: A folder for the usable replies. By default under the user's cache, or GLASSFIT_CACHE.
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
        self.earlier_urls: list[str] = []  # where this same server has been, whose cached replies count as its own
        self._lock = threading.Lock()

    def check(self, section: str) -> None:
        """Refuse settings that name no usable server. `section` is the name of their group, such as `teacher`."""
        require_at_least(1, section, concurrency=self.concurrency, attempts=self.attempts, max_tokens=self.max_tokens)
        require_at_least(0, section, timeout=self.timeout, retries=self.retries, temperature=self.temperature)
        if not (self.url and self.name):
            raise InputError(f"Name the server and its model, with --{section}.url and --{section}.name.")
        if not re.fullmatch(r"https?://(\[[\da-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/\S*)?", self.url):
            raise InputError(f"--{section}.url must be http:// or https://, a host, perhaps a port, and a path.")

    def ask(self, prompt: str, read: Callable[[str], T], draw: int = 0) -> T:
        """Return what `read` makes of the first sampled reply that it does not call `Unusable`.

        Another `draw` gives other samples.

        Only a usable reply is cached, so an item that had none is asked for again by the next run.
        """
        requests = [self._request(prompt, seed=draw * 1000 + attempt) for attempt in range(self.attempts)]
        for request in requests:
            for reply in self._cache.find(request):
                with suppress(Unusable):
                    result = read(reply.answer())
                    self._count("cached")
                    return result

        # A stop text could end a JSON object early.
        schema = {"response_format": read.response_format} if isinstance(read, VerdictReader) and not self.stop else {}
        for request in requests:
            try:
                reply = self._server.complete(request | schema)
                result = read(reply.answer())
            except Unusable as fault:
                self._count(f"unusable/{fault}")
                if isinstance(fault, Rejected) or request is requests[-1]:
                    raise
                if reply.fault == "cut_off":  # a bare verdict takes fewer tokens
                    schema = {}
            else:
                self._cache.store(request, reply)
                break
        return result

    def map(
        self, work: Callable[[T], U], items: Sequence[T], on_done: Callable[[int, int], None] = lambda *_: None
    ) -> list[U | Unusable]:
        """Run `work`, which may `ask`, on all items at once. `on_done` gets how many are done, and of how many."""

        def attempt(item: T) -> U | Unusable:
            try:
                return work(item)
            except Unusable as fault:
                return fault

        halted = self._server.halted
        with ThreadPoolExecutor(self.concurrency) as pool:
            futures = [pool.submit(attempt, item) for item in items]
            try:
                for done, future in enumerate(as_completed(futures), 1):
                    future.result()
                    on_done(done, len(items))
            finally:  # requests under way are paid for, so they finish into the cache. No other starts
                halted.set()
                pool.shutdown(cancel_futures=True)
                halted.clear()
        if len(items) > 1 and self._server.rejects_everything and not self.tally["cached"]:
            raise self._server.failure(f"it refuses every request. {self._server.last_rejection}")
        return [future.result() for future in futures]

    def _request(self, prompt: str, seed: int) -> dict[str, Any]:
        """Build the body of a request.

        The cache knows a request by these fields, in this order, whichever of them the server takes.
        """
        request: dict[str, Any] = {"model": self.name, "messages": [{"role": "user", "content": prompt}], "seed": seed}
        request |= {"temperature": self.temperature, "max_tokens": self.max_tokens}
        return request | {key: value for key, value in {"stop": self.stop, "extra_body": self._extra}.items() if value}

    def _count(self, what: str) -> None:
        with self._lock:
            self.tally[what] += 1

    @property
    def _cache(self) -> ReplyCache:
        folder = Path(self.cache_path).expanduser() if self.cache_path else cache_folder() / "replies"
        return ReplyCache(folder, [str(url).rstrip("/") for url in (*self.earlier_urls, self.url)])

    @cached_property
    def _server(self) -> Server:
        return Server(str(self.url), self.key_variable, self.timeout, self.retries, self._count)
