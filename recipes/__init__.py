"""What users run, as `python -m recipes.<name> <subcommand>`."""

import gc
import os
import sys

_modules = [argument for argument in sys.orig_argv[:5] if argument.startswith("recipes.")]
if sys.argv[:1] == ["-m"] and _modules:
    from recipes.quick.answers import answer_if_known

    answer_if_known(_modules[0], sys.argv[1:])
    # A third of a start would go on collecting garbage among the libraries' imports. `Commands.main` resumes that.
    gc.disable()
    # Huge pages, or each step faults its logits in 4 kB at a time. torch reads this as it is imported.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
