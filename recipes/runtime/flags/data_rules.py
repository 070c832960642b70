"""Which of the --data flags that recipes share go unread, by source and by subcommand."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused

FRACTIONS = "data.val_fraction data.test_fraction"
ONLY_BUILTIN = "it sizes the built-in data, and other data is given"
FROM_SIZES = "the built-in data is generated split by split. Pass --data.builtin_sizes"
NO_FILE_TO_SPLIT = Unused("data.split_version", "it is the rule that splits a file, and this data is generated")


def unused_data_flags(command: Command) -> Iterator[Unused]:
    """Yield the data flags that this command would not read."""
    if command["data.layout"] == "flat":
        yield Unused("data.max_row_tokens", "it is for --data.layout tree")
    if command.name == "predict":
        yield Unused("data.score_trained", "`predict` scores nothing, and leaves out no row")
    if command["data.source"] in ("auto", "builtin") and not _has_files(command):
        yield NO_FILE_TO_SPLIT
    if command.has("data.val_path"):
        yield from _text_sources(command)
        yield from _text_stages(command)


def _has_files(command: Command) -> bool:
    return bool(command["data.path"] or command["data.val_path"] or command["data.test_path"])


def _text_sources(command: Command) -> Iterator[Unused]:
    """Yield the unused flags among those that say where rows of text come from."""
    if command["prompt"]:
        rows = "data.source data.*path data.columns data.builtin_sizes data.seed"
        yield Unused(f"{rows} {FRACTIONS}", "--prompt takes the place of the data")
    if not _has_files(command):
        yield Unused(FRACTIONS, FROM_SIZES)
        yield Unused("data.columns", "it is for a file, and there is no --data.path")
        return
    yield Unused("data.builtin_sizes", ONLY_BUILTIN)
    if command.name == "predict":
        yield Unused(f"{FRACTIONS} data.seed", "`predict` takes all the rows of one file")
        given = [flag for flag in ("data.test_path", "data.path", "data.val_path") if command[flag]]
        yield Unused(" ".join(given[1:]), f"`predict` takes the rows of --{given[0]}")
    drawn = False
    for split in ("val", "test"):
        if command[f"data.{split}_path"]:
            yield Unused(f"data.{split}_fraction", f"--data.{split}_path gives that split")
        elif not command["data.path"]:
            yield Unused(f"data.{split}_fraction", "it is a share of --data.path, which is not given")
        else:
            drawn |= bool(command[f"data.{split}_fraction"])
    if not (drawn or command["data.mix_paths"]):
        yield Unused("data.seed", "it seeds the split, and none is drawn. --seed_everything seeds the training")


def _text_stages(command: Command) -> Iterator[Unused]:
    if command.name in ("validate", "test", "predict"):
        yield Unused("data.mix_paths data.mix_weights", "files are mixed only into training")
    if command.name == "predict":
        yield Unused("data.too_long", "`predict` refuses every row that is too long")
        yield Unused("data.train_on_prompts", "`predict` computes no loss")
