"""The error that a user can mend."""


class InputError(ValueError):
    """A mistake in a file, a flag or a model's name. The command line prints the message, without a traceback."""


def require_at_least(least: float, section: str, **flags: float | None) -> None:
    """Refuse any `--<section>.<flag>` below `least`. None stands for a flag that is not set."""
    for flag, value in flags.items():
        if value is not None and not value >= least:
            raise InputError(f"--{section}{'.' * bool(section)}{flag} must be at least {least}, not {value}.")
