"""Time a part of glassfit against its reference: `python scripts/benchmark.py <name>`, with nothing else running.

The last line of output is JSON. A `ratio` is the reference's time divided by glassfit's, so higher is better.
"""

import json
import sys
from pathlib import Path

from jsonargparse import auto_cli

sys.path.insert(1, str(Path(__file__).parents[1]))  # time this checkout, not an installed copy

from benchmarks.costom import costom
from benchmarks.curvature import curvature
from benchmarks.dpo import dpo
from benchmarks.generation import generation
from benchmarks.grpo import grpo
from benchmarks.monitor import monitor_memory, monitor_time
from benchmarks.planning import planning
from benchmarks.ppo import ppo
from benchmarks.probes import probes
from benchmarks.sampling import sampling
from benchmarks.sft import sft
from benchmarks.startup import startup
from recipes.runtime.terminal import plain_terminal

BENCHMARKS = [
    *(costom, sft, dpo, grpo, ppo, startup, sampling, generation),
    *(curvature, monitor_memory, monitor_time, probes, planning),
]

if __name__ == "__main__":
    with plain_terminal():
        print(json.dumps(auto_cli(BENCHMARKS)))
