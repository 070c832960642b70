"""What users run, as `python -m recipes.<name> <subcommand>`."""

import gc
import os
import sys

if sys.argv[:1] == ["-m"] and any(argument.startswith("recipes.") for argument in sys.orig_argv[:5]):
    # A third of a start would go on collecting garbage among the libraries' imports. `Commands.main` resumes that.
    gc.disable()
    # Huge pages, or each step faults its logits in 4 kB at a time. torch reads this as it is imported.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
