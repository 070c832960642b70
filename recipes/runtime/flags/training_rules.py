"""Which flags of the trainer, the model and the monitors go unread."""

from collections.abc import Iterator
from pathlib import Path

from recipes.runtime.flags.command import Command, Unused, only_for_training

_TRAINING_LOOP = (
    "trainer.max_* trainer.min_* trainer.limit_train_batches trainer.overfit_batches trainer.val_check_interval "
    "trainer.check_val_every_n_epoch trainer.num_sanity_val_steps trainer.log_every_n_steps "
    "trainer.enable_checkpointing trainer.enable_model_summary trainer.accumulate_grad_batches trainer.gradient_clip_* "
    "trainer.sync_batchnorm trainer.reload_dataloaders_every_n_epochs"
)
_OPTIMISER = (
    "model.optimizer model.lr model.weight_decay model.warmup model.schedule model.gradient_checkpointing model.compile"
)
_NOTHING_TO_PROBE = "there is nothing to probe. Give --data.probe_path a labelled file"
_STAGE_LIMIT = {"validate": "val", "test": "test", "predict": "predict"}
NO_ADAPTER = Unused("model.lora_*", "all weights are tuned, and there is no adapter")
FIT_DOES_NOT_PREDICT = Unused("trainer.limit_predict_batches", "this recipe's `fit` does not predict")


def unused_training_flags(command: Command) -> Iterator[Unused]:
    """Yield the flags of the trainer, the model and the monitors that this command would not read."""
    if command.has("trainer.max_steps"):  # the subcommands that are Lightning's
        yield Unused("trainer.default_root_dir", "everything goes to --run_dir")
        yield Unused("weights_only", "checkpoints always load with weights_only")
        yield Unused("verbose return_predictions", "results always go to the terminal and the run folder")
        yield from _in_fit(command) if command.name == "fit" else _outside_fit(command)
    if command["model.device_map"]:
        yield Unused("model.device", "--model.device_map places the model")
    if command["curvature.estimator"] == "pyhessian":
        yield Unused("curvature.smallest curvature.max_products curvature.basis_size", "it is for Lanczos alone")
    if command["curvature.top"] == 0:
        searches = "smallest tolerance max_products basis_size estimator preconditioned"
        yield Unused(
            " ".join(f"curvature.{name}" for name in searches.split()), "--curvature.top 0 finds no eigenvalue"
        )
    if command["curvature.density_samples"] == 0:
        yield Unused("curvature.density_steps", "there is no density without --curvature.density_samples")
    if command["probes.method"] == "mean_difference":
        yield Unused("probes.c probes.standardise probes.tolerance", "it is for --probes.method logistic")


def _in_fit(command: Command) -> Iterator[Unused]:
    if command["model.tuning"] == "full":
        yield NO_ADAPTER
    if command["trainer.enable_checkpointing"] is False:
        yield Unused("checkpoint.every_n_steps checkpoint.keep", "--trainer.enable_checkpointing is false")
    if command.has("data.probe_path") and not command["data.probe_path"]:
        yield Unused("probes.*", _NOTHING_TO_PROBE)
    for monitor in ("curvature", "probes"):
        yield from _monitor(command, monitor)
    yield from _traits(command)


def _traits(command: Command) -> Iterator[Unused]:
    if not command["traits.paths"]:
        yield Unused("traits.*", "there is no vector in --traits.paths", besides="traits.paths")
    elif not command.monitors("traits"):
        kept = "traits.paths traits.prevent traits.any_model" if command["traits.prevent"] else ""
        yield Unused("traits.*", "the monitor is off. Turn it on, as with --traits.every_n_steps 50", besides=kept)
    elif command["traits.time_budget"]:
        yield Unused("traits.every_n_steps", "--traits.time_budget takes its place")
    if not command["traits.label.question"]:
        yield Unused("traits.judge.*", "there is no --traits.label.question to judge")
    has_rule = any(command[f"traits.label.{rule}"] for rule in ("pattern", "function", "question"))
    if command["traits.read"] == "prompt" and not has_rule:
        yield Unused("traits.max_new_tokens", "only the prompts are read, and there is no rule in --traits.label")


def _monitor(command: Command, monitor: str) -> Iterator[Unused]:
    if not command.monitors(monitor):
        flags = f"{monitor}.* data.probe_path" if monitor == "probes" else f"{monitor}.*"
        yield Unused(flags, f"the monitor is off. Turn it on, as with --{monitor}.every_n_steps 100")
    elif command[f"{monitor}.time_budget"]:
        yield Unused(f"{monitor}.every_n_steps", f"--{monitor}.time_budget takes its place")


def _outside_fit(command: Command) -> Iterator[Unused]:
    yield only_for_training(f"{_TRAINING_LOOP} {_OPTIMISER} checkpoint.*", command)
    # Against an adapter or a checkpoint these are checked, and one that differs is refused with the stored value.
    if not (command["ckpt_path"] or (Path(command["model.name"]).expanduser() / "adapter_config.json").is_file()):
        yield only_for_training("model.lora_*", command)
    stage_limit = f"trainer.limit_{_STAGE_LIMIT[command.name]}_batches"
    yield Unused("trainer.limit_*_batches", f"`{command.name}` takes --{stage_limit}", besides=stage_limit)
    yield Unused("curvature.*", "it sets a monitor of `fit`. To measure a model, use recipes.curvature")
    yield Unused("traits.*", "it is for `fit`. To see what tuning changed, use `recipes.probe diff`")
    yield from _probes_outside_fit(command)


def _probes_outside_fit(command: Command) -> Iterator[Unused]:
    """Yield the probe flags that go unread outside `fit`. `validate` and `test` probe --data.probe_path."""
    if command.name != "predict" and command["data.probe_path"]:
        yield from unused_when_probing_once(command)
    elif command.name != "predict" and command.has("data.probe_path"):
        yield Unused("probes.*", _NOTHING_TO_PROBE)
    else:
        yield Unused("probes.* data.probe_path", f"`{command.name}` does not probe")


def unused_when_probing_once(command: Command) -> Iterator[Unused]:
    """Yield the probe flags that a subcommand which probes once does not read."""
    yield Unused("probes.time_budget", f"`{command.name}` probes once")
    if command["probes.every_n_steps"]:
        yield Unused("probes.every_n_steps", f"`{command.name}` probes once, or with 0 not at all")
    else:
        yield Unused("probes.* data.probe_path", "--probes.every_n_steps 0 turns the probes off")


def unused_seed(command: Command) -> Unused:
    """Return the rule for --seed_everything, in a subcommand that draws nothing with it."""
    hint = "what is drawn here is seeded by --data.seed" if command.has("data.seed") else "nothing is drawn"
    return Unused("seed_everything", hint)
