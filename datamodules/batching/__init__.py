"""Tokenise text, pack the tokens into rows, and group the rows into micro-batches and global batches."""

from datamodules.batching.chat import ChatFormat, Exchange
from datamodules.batching.datamodule import WindowDataModule
from datamodules.batching.loader import Share, WindowLoader
from datamodules.batching.tree import Layout, Packer, Rows, Targets, find_targets

__all__ = [
    "ChatFormat",
    "Exchange",
    "Layout",
    "Packer",
    "Rows",
    "Share",
    "Targets",
    "WindowDataModule",
    "WindowLoader",
    "find_targets",
]
