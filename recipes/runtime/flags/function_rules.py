"""Which flags go unread in the subcommands that are functions."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused


def unused_function_flags(command: Command) -> Iterator[Unused]:
    """Yield the flags that this command would not read, if it is a function."""
    if command["model.device_map"]:
        yield Unused("model.device", "--model.device_map places the model")
    if _ignores_seed(command):
        hint = "what is drawn here is seeded by --data.seed" if command.has("data.seed") else "nothing is drawn"
        yield Unused("seed_everything", hint)
    rules = {"costom": _costom, "anneal": _anneal, "audit": _audit, "beliefs": _beliefs, "curvature": _curvature}
    if command.recipe in rules:
        yield from rules[command.recipe](command)


def _ignores_seed(command: Command) -> bool:
    return (
        command.is_one_of("plansformer", "solve", "data")
        or command.is_one_of("beliefs", "probe", "vector", "generate")
        or command.is_one_of("anneal", "traces")
        or command.is_one_of("costom", "generate")
        or (command.is_one_of("costom", "trace") and not command["tune_steps"])
        or command.is_one_of("audit", "prefill")
        or (command.is_one_of("audit", "disposition") and bool(command["tuned"]))
    )


def _costom(command: Command) -> Iterator[Unused]:
    if command.name == "trace":
        yield Unused("model.read_layer model.write_layer", "`trace` sweeps the layers. Choose them with --layers")
        yield Unused("model.max_new_tokens", "`trace` writes no utterances")
        if not command["tune_steps"]:
            yield Unused("fit fit.*", "nothing is trained without --tune_steps")
    if command.name == "chat" or (command.name == "generate" and command["dialogue"]):
        yield Unused("model.batch_size", "there is one dialogue")
    if command.name == "study" and not (command["judge.url"] or command["judge.name"]):
        yield Unused("judge.*", "there is no judge. Name one with --judge.url and --judge.name")


def _anneal(command: Command) -> Iterator[Unused]:
    if command.name == "scenarios" and not command["judge.url"]:
        yield Unused("judge.key_variable", "without --judge.url, the judge has the teacher's server and key")
    builtin = command["data.source"] == "auto" and not command["data.path"]
    if command.name == "traces" and builtin and not (command["teacher.url"] or command["teacher.name"]):
        reason = "with no teacher the traces come from templates. Name one with --teacher.url and --teacher.name"
        yield Unused("teacher.* words data.values_path", reason)
    if (command["ppo"] or {}).get("model.reward"):
        yield Unused("reward reward.*", "with --ppo.model.reward, no reward model is trained")
    if command["arm"] == "rlhf" or command["arms"] == ["rlhf"]:
        yield Unused("sft sft.*", "the rlhf arm has no SFT stage")


def _audit(command: Command) -> Iterator[Unused]:
    if command["data.source"] != "plans":
        yield Unused("data.planning data.sizes", "it is for --data.source plans")
    if not command["data.path"]:
        yield Unused("data.columns", "it is for a file, and there is no --data.path")
    if not command["label.question"]:
        yield Unused("judge.*", "there is no --label.question to judge")
    has_labels = command["data.path"] or command["data.source"] == "plans"
    if has_labels and not (command["label.pattern"] or command["label.function"] or command["label.question"]):
        yield Unused("label.max_new_tokens", "the data's own labels are used, and nothing is generated for them")


def _beliefs(command: Command) -> Iterator[Unused]:
    if command.name == "steer":
        yield Unused("data.split", "it is for `probe`. `steer` always splits by template")
    if command.name == "steer" and command["data.source"] == "bigtom":
        yield Unused("data.seed", "BigToM's templates are split in their order. --seed_everything seeds the controls")
    if command.name == "generate":
        yield Unused("model.batch_size", "there is one prompt")


def _curvature(command: Command) -> Iterator[Unused]:
    if command["curvature.batch_size"]:
        yield Unused("data.batch_size", "--curvature.batch_size takes its place")
    if not command["landscape.points"]:
        yield Unused("landscape.radius", "--landscape.points 0 draws no landscape")
    elif command["curvature.dtype"] == "bfloat16" or command["curvature.top"] == 1:
        yield Unused("landscape.*", "a landscape needs --curvature.top 2 or more, and --curvature.dtype float32")
