"""What users run, as `python -m recipes.<name> <subcommand>`."""

import gc
import sys

# A third of a start would go on collecting garbage among the libraries' imports. `Commands.main` resumes that.
if sys.argv[:1] == ["-m"] and any(argument.startswith("recipes.") for argument in sys.orig_argv[:5]):
    gc.disable()
