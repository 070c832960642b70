"""What the server of `tests.processes` imports before it forks."""

import gc
import os
from importlib import import_module
from importlib.util import find_spec

gc.disable()
os.environ["DS_ACCELERATOR"] = "cpu"
for name in ["tests.processes", "tests.watchers", *(["deepspeed"] if find_spec("deepspeed") else [])]:
    import_module(name)
gc.freeze()
gc.enable()
