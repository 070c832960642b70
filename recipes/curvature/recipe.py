"""The subcommands of `python -m recipes.curvature`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from lightning.pytorch.utilities import move_data_to_device

from callbacks.lightning_host import contract_loss
from datamodules.errors import require_at_least
from datamodules.sft import SFTDataModule
from modules.backbone import ModelSource
from modules.backbone.placement import Placement
from modules.curvature import CurvatureEstimator
from modules.curvature.by_block import group_by_block
from modules.curvature.landscape import Grid
from modules.curvature.planning import plan_measurement
from modules.curvature.study import study_curvature
from modules.sft import SFT
from recipes.curvature.flags import unused_flags
from recipes.runtime.functions import Commands, FlagsOf
from recipes.runtime.origin import recall_history
from recipes.runtime.redrawing import report
from recipes.runtime.report.curvature import report_study, save_study
from recipes.runtime.runs import Run
from recipes.runtime.terminal import say


@dataclass
class CurvatureOptions(CurvatureEstimator):
    """The --curvature flags of `measure`: the estimator's settings, and how many rows the loss is taken over.

    Args:
        batches: How many to draw from the validation rows, or with none from the training rows.
        batch_size: Rows in each. By default --data.batch_size.
    """

    batches: int = 4
    batch_size: int | None = None


Model = Annotated[Any, FlagsOf(ModelSource)]
Data = Annotated[Any, FlagsOf(SFTDataModule, ("probe_path", "num_workers", "max_new_tokens"), {"batch_size": 2})]


def measure(run: Run, model: Model, data: Data, curvature: CurvatureOptions, landscape: Grid) -> None:
    """Measure the Hessian's extreme eigenvalues, for any model or export on any SFT data."""
    estimator = curvature
    grid = landscape
    module = SFT(**model)
    require_at_least(1, "curvature", top=estimator.top, batches=estimator.batches, batch_size=estimator.batch_size)
    if grid.points and (estimator.dtype == "bfloat16" or estimator.top == 1):
        grid.points = 0
        say("No landscape: it needs two eigenvectors, and float32, since bf16 would round its steps away.")
    data = SFTDataModule(module.chat, **data)
    data.history = recall_history(module.source)
    split = "validation" if data.has_split("val") else "training"
    data.setup("validate" if data.has_split("val") else "fit")
    size = estimator.batch_size or data.batch_size
    rows = min(estimator.batches * size, len(data.loss_examples()[0]))

    module.load_merged(getattr(torch, estimator.dtype))
    module.to(Placement().torch_device)
    batches = move_data_to_device(data.loss_batches(estimator.batches, size), module.device)
    memory, graphs_to_keep = plan_measurement(estimator, module, contract_loss, batches)
    weights = estimator.choose_weights(module).values()
    count = sum(weight.numel() for weight in weights)
    blocks = group_by_block(module, weights)
    lead = (
        f"The Hessian in {count:,} parameters of {model.name}"
        f"{', with its adapter merged' if module.source.adapter else ''}, in {estimator.dtype}. The loss is the mean "
        "over "
        f"the trained tokens of {rows} {split} rows of {data.describe()}, in {len(batches)} batches."
    )
    run.begin(module.source, data.digests(), f"{lead}\nBesides the model it needs {memory}.")

    with estimator.hessian(module, contract_loss, batches, graphs_to_keep) as hessian:
        hessian.on_product = lambda products: products % 5 or say(f"Hessian-vector product {products}")
        study = study_curvature(estimator, hessian, grid, run.seed, blocks)
    findings = report_study(study)
    save_study(run.folder, study)
    findings.results.update({"curvature/rows": rows, "curvature/parameters": count})
    run.finish(lead, findings)


class CurvatureRecipe(Commands):
    """The sharpness of a model's loss, and the landscape around its weights."""

    recipe = "curvature"
    unused_flags = staticmethod(unused_flags)
    data_recipe = "sft"
    examples: ClassVar = {"measure": "--model.name runs/first/export", "report": "--run_dir runs/first"}

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {"measure": measure, "report": report}
