"""`python -m recipes.curvature measure`: the sharpness of a model's loss, and the landscape around its weights."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from rich.console import Console

from callbacks.curvature import contract_loss
from datamodules.errors import require_at_least
from datamodules.sft import SFTDataModule
from modules.backbone import ModelSource
from modules.curvature import Gauge
from modules.curvature.landscape import Grid
from modules.curvature.study import study_curvature
from modules.sft import SFT
from recipes.runtime.arguments import Parser
from recipes.runtime.curvature_report import report_study, save_study
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.terminal import plain_terminal, say


@dataclass
class Sampling(Gauge):
    """How to measure, and on how many rows.

    Args:
        batches: How many to draw from the validation rows, or with none from the training rows.
        batch_size: Rows in each. By default --data.batch_size.
    """

    batches: int = 4
    batch_size: int | None = None


def measure(settings: Any, config: str) -> None:
    folder, gauge = RunFolder.new(settings.run_dir, "curvature"), Sampling(**settings.curvature)
    folder.require_empty()
    require_at_least(1, "curvature", batches=gauge.batches, batch_size=gauge.batch_size)
    grid, module = Grid(**settings.landscape), SFT(**settings.model)
    if gauge.dtype == "bfloat16" or gauge.top == 1:
        grid.points = 0
        say("No landscape: it needs two eigenvectors, and float32, since bf16 would round its steps away.")
    data = SFTDataModule(module.chat, **settings.data)
    split = "validation" if data.has_split("val") else "training"
    data.setup("validate" if data.has_split("val") else "fit")
    size = gauge.batch_size or data.batch_size
    rows = min(gauge.batches * size, len(data.loss_examples()[0]))

    module.load_merged(getattr(torch, gauge.dtype))
    module.to("cuda" if torch.cuda.is_available() else "cpu")
    batches = move_data_to_device(data.loss_batches(gauge.batches, size), module.device)
    memory, graphs_to_keep = gauge.plan(module, contract_loss, batches)
    count = sum(weight.numel() for weight in gauge.choose_weights(module).values())
    lead = (
        f"The Hessian in {count:,} parameters of {settings.model.name}"
        f"{', with its adapter merged' if module.source.adapter else ''}, in {gauge.dtype}. The loss is the mean over "
        f"the trained tokens of {rows} {split} rows of {data.describe()}, in {len(batches)} batches."
    )
    folder.begin("curvature", "measure", module.source, data.digests(), config)
    say(f"{lead}\nBesides the model it needs {memory}.\nRun folder: {folder.path}")

    with gauge.hessian(module, contract_loss, batches, graphs_to_keep) as hessian:
        hessian.on_product = lambda n: n % 5 or say(f"Hessian-vector product {n}")
        study = study_curvature(gauge, hessian, grid, settings.seed_everything)
    findings = report_study(study)
    save_study(folder, study)
    folder.write_json("results.json", findings.results | {"curvature/rows": rows, "curvature/parameters": count})
    folder.write_report("glassfit: curvature measure", lead, findings.sections)
    Console().print(findings.summary)
    print(f"Report: {folder.path / 'report.html'}")


def main(arguments: list[str]) -> None:
    purpose = "Measure the Hessian's extreme eigenvalues, for any model or export on any SFT data."
    flags = Parser(description=purpose)
    flags.add_argument("--config", action="config", help="A configuration file, such as a run's config.yaml.")
    flags.add_argument("--run_dir", type=str | None, help="Where everything goes. By default, new under runs/.")
    flags.add_argument("--seed_everything", type=int, default=0, help="Seeds the start of the search.")
    flags.add_class_arguments(ModelSource, "model")
    flags.add_class_arguments(SFTDataModule, "data", skip={"chat", "probe_path", "num_workers", "max_new_tokens"})
    flags.add_class_arguments(Sampling, "curvature")
    flags.add_class_arguments(Grid, "landscape")
    flags.set_defaults({"data.batch_size": 2})
    parser = Parser(prog="python -m recipes.curvature", description=purpose)
    parser.add_subcommands().add_subcommand("measure", flags, help=purpose)
    with plain_terminal():
        settings = parser.parse_args(arguments).measure
        stored = settings.clone()
        stored.pop("run_dir")
        measure(settings, flags.dump(stored))


if __name__ == "__main__":
    main(sys.argv[1:])
