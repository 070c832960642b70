"""Probe data that comes as text: a labelled file, or a `ProbeSet` of strings."""

import copy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoTokenizer

from datamodules import InputError
from datamodules.batching import ChatFormat
from datamodules.probing import ProbeSet
from datamodules.records import Files
from datamodules.text.encoding import Encoder
from datamodules.text.example import Passage
from datamodules.text.probes import encode_to_probe, read_probe_set
from modules.backbone.blocks import find_language_model
from modules.backbone.loading import loading

ProbeData = ProbeSet | str | Path


def tokenise_probe_data(module: nn.Module, data: ProbeData, tokenizer: Any = None) -> ProbeSet:
    """Return the data as the module's token ids. A `ProbeSet` of ids or tensors is returned as it is.

    A string is read as a file's `text` row is. By default the tokenizer is the module's own, or else the one that was
    saved with its language model.
    """
    if isinstance(data, ProbeSet) and not isinstance(data.examples[0], str):
        return data
    chat = find_chat_format(module, tokenizer)
    encoder = Encoder(chat)
    max_length = chat.max_length or sys.maxsize
    if not isinstance(data, ProbeSet):
        return read_probe_set(Files(), str(data), encoder, max_length)
    passages = []
    for index, text in enumerate(data.examples):
        if not (isinstance(text, str) and text):
            raise InputError(f"Example {index} to probe is {text!r}. Give every example some text.")
        passages.append(Passage(f"Example {index} to probe", "", text))
    examples = [encode_to_probe(passage, encoder, max_length) for passage in passages]
    return replace(data, examples=examples, texts=data.examples if data.texts is None else data.texts)


def find_chat_format(module: nn.Module, tokenizer: Any) -> ChatFormat:
    """Return the chat format of `tokenizer`, or else the module's own, or else the one saved with its model."""
    if tokenizer is None and isinstance(chat := getattr(getattr(module, "source", None), "chat", None), ChatFormat):
        return chat
    model = find_language_model(module)
    tokenizer = getattr(module, "tokenizer", None) if tokenizer is None else tokenizer
    if tokenizer is None:
        if model is None or not model.name_or_path:
            raise InputError("Probing text needs the model's tokenizer. Pass tokenizer=..., or give token ids.")
        with loading(model.name_or_path):
            tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    if tokenizer.eos_token is None:  # an encoder's texts end with its separator
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.eos_token = tokenizer.sep_token
    config = None if model is None else model.config.get_text_config()
    return ChatFormat(tokenizer, getattr(config, "max_position_embeddings", None))
