"""What a command prints besides its results, and how it ends."""

import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import torch
import transformers
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from callbacks import Progress
from datamodules import InputError
from modules.out_of_memory import OUT_OF_MEMORY, typed_out_of_memory
from modules.training.loss import NotFinite
from recipes.runtime.checkpoints import Terminated

# Gloo raises a plain RuntimeError when a peer has gone, so only its text tells it from any other.
_PEER_ENDED = re.compile("Connection (closed|reset) by peer|remote process exited")


@rank_zero_only
def say(text: str) -> None:
    """Print a message to standard error, on the first rank only."""
    print(text, file=sys.stderr)


def progress(stage: str) -> Callable[[int, int], None]:
    """Return a progress display for work outside a trainer. Call it with how much is done, and of how much."""
    return rank_zero_only(partial(Progress().show, stage))


@contextmanager
def plain_terminal() -> Iterator[None]:
    """Leave out the libraries' banners, and end a user's mistake in one line."""
    for name in ("lightning.pytorch", "lightning.fabric"):  # warnings still show
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it misses a kernel that is never used
    # Lightning 2.6 itself makes this deprecated call, for any loader at all.
    warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")
    warnings.filterwarnings("ignore", message=r"`torch\.distributed\.\w+_tensor` is deprecated")  # DeepSpeed's calls
    if not torch.cuda.is_available():  # or DeepSpeed warns of it, even when only imported by `save_pretrained`
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    # bf16 on a CPU would keep kernels for 1,024 shapes, and each batch has new ones.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        with typed_out_of_memory():
            yield
    except (NotFinite, Terminated) as stop:
        # All ranks raise these. If any but the first failed, its launcher would kill the rest before they could speak.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            say(f"error: {stop}" if isinstance(stop, NotFinite) else str(stop))
            raise SystemExit(2 if isinstance(stop, NotFinite) else stop.status) from stop
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and not isinstance(stop.__context__, KeyboardInterrupt):  # as Lightning's is
            raise
        say("\nInterrupted. What was saved stays.")
        raise SystemExit(128 + signal.SIGINT) from stop
    except SIGTERMException as stop:  # outside training. It would exit with 0
        raise SystemExit(128 + signal.SIGTERM) from stop
    except (InputError, MisconfigurationException, OSError, FloatingPointError) as error:
        _fail(str(error), error)
    except OUT_OF_MEMORY as error:
        advice = "Lower --data.batch_size. In training, --model.gradient_checkpointing true helps too."
        _fail(f"Out of memory. {advice}", error)
    except RuntimeError as error:
        if not _PEER_ENDED.search(str(error)):
            raise
        _fail("Another rank has ended. Once its cause is fixed, resume in this --run_dir with --ckpt_path last.", error)


def _fail(message: str, error: Exception) -> NoReturn:
    print(f"error: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
    raise SystemExit(2) from error
