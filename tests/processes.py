"""Recipes in processes of their own, alone or on several ranks.

Importing the libraries takes far longer than a tiny run. So most are forked from a server that has done it once, and
`start` is for what must begin as a user's command does.
"""

import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading

import pytest
from lightning.pytorch.utilities import rank_zero_only

from tests import second_device
from tests.runs import RECIPES, ROOT

TIMEOUT = 600
TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
_VARIABLES = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.preloaded"])


def start(*arguments, **variables):
    """A Python process that leads a group of its own."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    environment = os.environ | _VARIABLES | variables
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, **options)


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        process.terminate()
        raise
    return _checked(output, process.returncode, status)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(command, status=0):
    """`python -m recipes.…`, and its output. Lightning itself starts any further rank."""
    return _fork(_as_module, command, status)


def run_on_two_ranks(commands, status=0):
    """One after another, on ranks with the variables that torchrun sets. `{rank}` in a flag becomes each one's."""
    return _fork(_as_two_ranks, commands, status)


def run_with_second_device(work):
    """Call `work`, a function that can be pickled, in a process that has the simulated accelerator."""
    return _fork(_with_second_device, work, 0)


def _checked(output, found, status):
    assert found == status, output[max(0, output.find("Traceback")) :][:15000]
    return output


def _fork(work, argument, status):
    reader, writer = _SERVER.Pipe(duplex=False)
    process = _SERVER.Process(target=_lead, args=(work, argument, writer, dict(os.environ) | _VARIABLES))
    with pytest.MonkeyPatch.context() as patch:  # the first call starts the server
        for name, value in _VARIABLES.items():
            patch.setenv(name, value)
        process.start()
    writer.close()
    watchdog = threading.Timer(TIMEOUT, os.killpg, (process.pid, signal.SIGKILL))
    watchdog.start()
    with reader, open(reader.fileno(), closefd=False) as file:
        output = file.read()
    process.join()
    watchdog.cancel()
    return _checked(output, process.exitcode, status)


def _lead(work, argument, output, variables):
    os.setsid()
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    os.environ.clear()
    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)
    work(argument)


def _as_module(command):
    recipe, *sys.argv[1:] = command
    del sys.modules[f"recipes.{recipe}"]
    runpy.run_module(f"recipes.{recipe}", run_name="__main__", alter_sys=True)


def _with_second_device(work):
    second_device.install()
    work()


def _as_two_ranks(commands):
    shared = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def run(rank):
        os.environ.update({name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()})
        rank_zero_only.rank = rank  # Lightning reads it on import
        for recipe, *arguments in commands:
            RECIPES[recipe].main([argument.replace("{rank}", str(rank)) for argument in arguments])

    (second := multiprocessing.Process(target=run, args=(1,))).start()
    run(0)
    second.join()
    sys.exit(second.exitcode)
