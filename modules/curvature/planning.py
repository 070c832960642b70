"""The checks before the first measurement: that it fits into memory, and that its products are right."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from datamodules.errors import InputError, setting
from modules.curvature.lanczos import least_basis_size
from modules.curvature.measurement import CurvatureEstimator
from modules.curvature.memory import (
    GRAPH_GROWTH,
    WORKING_VECTORS,
    Memory,
    copied_bytes,
    in_units,
    saved_bytes,
)
from modules.curvature.objective import LossFunction
from modules.curvature.stand_ins import stays_sharded
from modules.curvature.verification import verify_products
from modules.memory_limits import free_bytes
from modules.ranks import count_parameters, failing_together, gather_in_order, rank_and_count


def plan_measurement(
    estimator: CurvatureEstimator,
    module: nn.Module,
    loss: LossFunction,
    batches: Sequence[Any],
    ranks_on_node: int = 1,
    reserved: int = 0,
) -> tuple[Memory, int]:
    """Refuse what cannot fit beside `reserved` bytes, and a model whose products are wrong.

    Returns the need, and how many graphs may be kept. All ranks call this, and raise together.
    """
    weights = list(estimator.choose_weights(module).values())
    device = weights[0].device
    ranks = rank_and_count()[1]
    vector = sum(map(count_parameters, weights)) * max(4, weights[0].itemsize)
    eigenvectors = (estimator.top + estimator.smallest) * vector // ranks
    basis = estimator.basis_bytes(vector, estimator.basis_rows(vector)) + eigenvectors if estimator.top else 0
    working = WORKING_VECTORS * vector // (ranks if stays_sharded(module, weights) else 1)
    need = Memory(copied_bytes(module, weights, estimator.dtype == "float32"), working, basis)
    if estimator.memory_gb is None:
        room = free_bytes(device, ranks_on_node) - reserved
        host: float = free_bytes(torch.device("cpu"), ranks_on_node)
    else:
        room = int(estimator.memory_gb * 1e9)
        host = math.inf
    _require_room(estimator, need, device, room, host, vector)

    with estimator.objective(module, loss, batches, twice=bool(estimator.top)) as objective, failing_together():
        own_batches = objective.own_batches
        saved = max((saved_bytes(objective, index) for index in own_batches), default=0)
        if objective.depends_on(weights):
            raise InputError(
                "The curvature's loss reaches a weight through a stored reference, such as a list, and would miss "
                "its curvature. Take weights from the module when the loss runs, as with module.parameters()."
            )
    need = replace(need, graph=saved * (GRAPH_GROWTH if estimator.top else 1))
    _require_room(estimator, need, device, room, host, vector)
    if estimator.top:
        with estimator.hessian(module, loss, batches[:1], graphs_to_keep=1) as hessian:
            verify_products(hessian)
    spare_graphs = (room - need.on(device)) // 2 // max(1, need.graph)
    graphs_to_keep = len(batches) if spare_graphs >= len(own_batches) - 1 else spare_graphs
    return need, min(gather_in_order([[graphs_to_keep]]))  # ranks that run in step must keep the same ones


def _require_room(
    estimator: CurvatureEstimator, need: Memory, device: torch.device, room: int, host: float, vector: int
) -> None:
    """Refuse a measurement that does not fit, naming settings with which it would."""
    refusals = []
    if (short := max(need.on(device) - room, need.basis - host)) > 0:
        fewest = least_basis_size(estimator.top)
        spare_rows = estimator.basis_rows(vector) - fewest if estimator.top else 0
        basis_counts = device.type == "cpu" or need.basis > host
        savings = {
            setting("curvature.basis_size", fewest): basis_counts * estimator.basis_bytes(vector, spare_rows),
            setting("curvature.dtype", "bfloat16"): need.copy // 2 if estimator.dtype == "float32" else 0,
            f"{setting('curvature.parameters')} with fewer of them": 0.99 * (need.vectors + need.basis),
            f"{setting('curvature.batch_size')} with fewer or shorter examples": 0.9 * need.graph,
        }
        enough = [advice for advice, saving in savings.items() if saving >= short]
        last_resort = f"{setting('curvature.every_n_steps', 0)}, and measure the export on a larger machine"
        limit = "is free" if estimator.memory_gb is None else setting("curvature.memory_gb")
        refusals.append(
            f"Measuring curvature needs {'' if need.graph else 'at least '}{need}, which is {in_units(short)} "
            f"more than {limit}. Pass {' or '.join(enough[:2]) or last_resort}."
        )
    if refusals := gather_in_order([refusals]):
        raise InputError(refusals[0])
