"""Plans for larger problems, from Fast Downward as a process: by A* with LM-cut, or by LAMA. It is under the GPL."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from datamodules.errors import setting
from datamodules.fingerprints import digest_of
from datamodules.planning.problem import Plan, Problem

SEARCH = "astar(lmcut())"
BLIND_SEARCH = "astar(blind())"  # LM-cut takes no conditional effects, nor the axioms that quantifiers turn into
LAMA = "lama-first"
_UNSUPPORTED = 34
_UNSOLVABLE = (10, 11, 12)
_OUT_OF_MEMORY = (20, 22)


class Unsolved(Exception):
    """Fast Downward neither found a plan nor proved that there is none. The message says why."""


def run_fast_downward(problem: Problem, time_limit: float, cache: Path | None, *, optimal: bool = True) -> Plan | None:
    """Return an optimal plan or else LAMA's first, or None if there is none. Plans are kept in the folder `cache`."""
    texts = {"domain.pddl": problem.domain.text, "problem.pddl": problem.to_pddl()}
    search = SEARCH if optimal else LAMA
    stored = cache / f"{digest_of((search, texts))}.plan" if cache else None
    if stored and stored.is_file():
        return _read_plan(stored)
    if not (package := find_spec("up_fast_downward")):
        raise Unsolved("too large for the built-in search. Install Fast Downward: pip install up-fast-downward")
    driver = Path(str(package.origin)).parent / "downward" / "fast-downward.py"
    if cache:
        cache.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=cache) as folder:
        for name, text in texts.items():
            Path(folder, name).write_text(text, "utf-8")
        command = [sys.executable, str(driver)]
        arguments = [*texts, "--search", search] if optimal else ["--alias", search, *texts]
        status, output = _run([*command, *arguments], folder, time_limit)
        if optimal and status == _UNSUPPORTED:
            status, output = _run([*command, *texts, "--search", BLIND_SEARCH], folder, time_limit)
        if status in _UNSOLVABLE:
            return None
        if status:
            cause = "it ran out of memory" if status in _OUT_OF_MEMORY else " ".join(output.split())[-200:]
            raise Unsolved(f"Fast Downward failed with status {status}: {cause}")
        plan = Path(folder, "sas_plan")
        return _read_plan(plan.replace(stored) if stored else plan)


def _run(command: list[str], folder: str, time_limit: float) -> tuple[int, str]:
    """Run the driver, and return its exit status and its output.

    It starts processes of its own, so it leads a group, which ends with it.
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, text=True, start_new_session=True, **pipes) as process:  # type: ignore[call-overload]
        try:
            output, _ = process.communicate(timeout=time_limit)
        except subprocess.TimeoutExpired as error:
            raise Unsolved(
                f"Fast Downward found no plan in {time_limit:g} s. Raise {setting('data.time_limit')}"
            ) from error
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output


def _read_plan(path: Path) -> Plan:
    return tuple(tuple(line.strip("()").split()) for line in path.read_text("utf-8").splitlines() if line[:1] == "(")
