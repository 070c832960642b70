"""The subcommands of `python -m recipes.curvature`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Annotated, Any, ClassVar

import torch
from lightning.pytorch.utilities import move_data_to_device

from callbacks.lightning_host import contract_loss
from datamodules.errors import InputError, require_at_least
from datamodules.holdout import TrainingHistory
from datamodules.sft import SFTDataModule
from datamodules.text.batches import TextBatch
from modules.backbone import ModelSource
from modules.backbone.lower_blocks import LowerBlocks
from modules.backbone.placement import Placement
from modules.curvature import CurvatureEstimator
from modules.curvature.by_block import group_by_block
from modules.curvature.landscape import Grid
from modules.curvature.planning import plan_measurement
from modules.curvature.study import Study, study_curvature
from modules.loss import Loss
from modules.sft import SFT
from recipes.curvature.flags import unused_flags
from recipes.runtime.functions import Commands, FlagsOf
from recipes.runtime.origin import recall_history
from recipes.runtime.redrawing import report
from recipes.runtime.report.curvature import add_comparison, report_study, save_study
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


def measure(
    run: Run, model: Model, data: Data, curvature: CurvatureOptions, landscape: Grid, compare: str | None = None
) -> None:
    """Measure the Hessian's extreme eigenvalues, for any model or export on any SFT data.

    Args:
        compare: Another model or export, to measure on the same rows. The differences are paired by batch.
    """
    require_at_least(1, "curvature", top=curvature.top, batches=curvature.batches, batch_size=curvature.batch_size)
    if landscape.points and (curvature.dtype == "bfloat16" or curvature.top == 1):
        landscape.points = 0
        cause = "it needs two eigenvectors" if curvature.top == 1 else "bf16 would round its steps away"
        say(f"No landscape: {cause}.")
    module = SFT(**model)
    other = SFT(name=compare, trust_remote_code=model.trust_remote_code) if compare else None
    history = reduce(or_, (recall_history(measured.source) for measured in (module, other) if measured))
    rows = _Rows.draw(module, data, history, curvature)
    other_rows = _Rows.draw(other, data, history, curvature) if other else rows
    if other_rows.tokens != rows.tokens:
        raise InputError(
            f"{compare} makes other tokens of these rows, so its batches cannot be paired. Measure it alone."
        )

    measured_model = _MeasuredModel(module, rows, curvature)
    lead = (
        f"The Hessian in {measured_model.parameters:,} parameters of {model.name}"
        f"{', with its adapter merged' if module.source.adapter else ''}, in {curvature.dtype}. The loss is the mean "
        f"over the trained tokens of {rows.count} {rows.description}, in {len(rows.batches)} batches."
    )
    run.begin(module.source, rows.digests, f"{lead}\nBesides the model it needs {measured_model.memory}.")
    study = measured_model.study(landscape, run.seed)
    findings = report_study(study)
    save_study(run.folder, study)
    findings.results.update({"curvature/rows": rows.count, "curvature/parameters": measured_model.parameters})
    if other:
        del module.backbone  # so that one model is in memory at a time
        other_study = _MeasuredModel(other, other_rows, curvature).study(Grid(points=0), run.seed)
        findings = add_comparison(findings, study, other_study, str(compare))
    run.finish(lead, findings)


@dataclass(frozen=True)
class _Rows:
    """The rows over which the loss is taken, in one model's tokens."""

    batches: list[TextBatch]
    as_one_batch: list[TextBatch]
    count: int
    description: str
    digests: dict[str, str]

    @classmethod
    def draw(cls, module: SFT, flags: Any, history: TrainingHistory, options: CurvatureOptions) -> "_Rows":
        data = SFTDataModule(module.chat, **flags)
        data.history = history
        held_out = data.has_split("val")
        data.setup("validate" if held_out else "fit")
        size = options.batch_size or data.batch_size
        count = min(options.batches * size, len(data.loss_examples()[0]))
        description = f"{'validation' if held_out else 'training'} rows of {data.describe()}"
        batches = data.loss_batches(options.batches, size)
        return cls(batches, data.loss_batches(1, count), count, description, data.digests())

    @property
    def tokens(self) -> list[list[int]]:
        """Each batch's trained tokens."""
        return [batch.targets.tokens.tolist() for batch in self.batches]


class _MeasuredModel:
    """A model that is loaded with its adapter merged, and checked for a measurement."""

    def __init__(self, module: SFT, rows: _Rows, estimator: CurvatureEstimator) -> None:
        module.load_merged(getattr(torch, estimator.dtype))
        self.module = module.to(Placement().torch_device)
        self.estimator = estimator
        self.batches = move_data_to_device(rows.batches, module.device)
        self.memory, self._graphs_to_keep = plan_measurement(estimator, module, contract_loss, self.batches)
        # Where all graphs fit, so does that of one batch of all rows, and a product then passes over the weights once.
        all_fit = self._graphs_to_keep == len(self.batches)
        self._searched = move_data_to_device(rows.as_one_batch, module.device) if all_fit else self.batches
        self.parameters = sum(weight.numel() for weight in estimator.choose_weights(module).values())

    def study(self, grid: Grid, seed: int) -> Study:
        weights = self.estimator.choose_weights(self.module).values()
        blocks = group_by_block(self.module, weights)
        lower_blocks = LowerBlocks(self.module.backbone, weights)

        def loss(module: SFT, batch: TextBatch) -> Loss:
            with lower_blocks.skipped(batch.rows):
                return module.loss(batch)

        with self.estimator.hessian(self.module, loss, self._searched, self._graphs_to_keep) as hessian:
            hessian.on_product = _show_products
            return study_curvature(self.estimator, hessian, self.batches, grid, seed, blocks)


def _show_products(products: int) -> None:
    if products % 5 == 0:
        say(f"Hessian-vector product {products}")


class CurvatureRecipe(Commands):
    """The sharpness of a model's loss, and the landscape around its weights."""

    recipe = "curvature"
    unused_flags = staticmethod(unused_flags)
    data_recipe = "sft"
    examples: ClassVar = {"measure": "--model.name runs/first/export", "report": "--run_dir runs/first"}

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {"measure": measure, "report": report}
