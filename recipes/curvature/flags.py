"""Which flags of `recipes.curvature` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    if command["curvature.batch_size"]:
        yield Unused("data.batch_size", "--curvature.batch_size takes its place")
    if not command["landscape.points"]:
        yield Unused("landscape.radius", "--landscape.points 0 draws no landscape")
    elif command["curvature.dtype"] == "bfloat16" or command["curvature.top"] == 1:
        yield Unused("landscape.*", "a landscape needs --curvature.top 2 or more, and --curvature.dtype float32")
