"""The keys of the cache's entries. A key covers all that its entry depends on, so no entry is ever stale."""

import sys
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from datamodules.batching import ChatFormat
from datamodules.fingerprints import digest_of

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = ("datasets", "jinja2", "pyarrow", "pydantic", "tokenizers", "transformers")


def cache_key(maker: type, *inputs: object) -> str:
    """Return the key of what a data module's class makes of some inputs, whose `repr` must tell them apart.

    It also covers the source of that class and of this package, and the libraries' versions.
    """
    return digest_of((_code_digest(maker), inputs))[:32]


def describe_chat(chat: ChatFormat) -> tuple[object, ...]:
    """Return all of a chat format that tokens depend on. The model's name is no part of that."""
    tokenizer = chat.tokenizer
    return (
        type(tokenizer).__name__,
        digest_of(tokenizer.backend_tokenizer.to_str()),
        tokenizer.chat_template,
        sorted(tokenizer.special_tokens_map.items()),
        sorted(tokenizer.all_special_ids),
        tokenizer.split_special_tokens,
        chat.template.thinking,
        chat.template.trained_to_think,
        chat.pad_id,
        chat.max_length,
        chat.embedded_tokens,
    )


@cache
def _code_digest(maker: type) -> str:
    class_files = [getattr(sys.modules.get(base.__module__), "__file__", None) for base in maker.__mro__]
    paths = [*sorted(_PACKAGE.rglob("*.py")), *(Path(file) for file in class_files if file)]
    sources = [sha256(path.read_bytes()).hexdigest() for path in paths if path.is_file()]
    return digest_of((maker.__qualname__, sources, sys.version_info[:2], list(map(version, _LIBRARIES))))
