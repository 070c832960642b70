"""Products with the Hessian of a loss, by differentiating its gradient."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from modules.curvature.objective import Objective
from modules.ranks import failing_together

_Graph = tuple[dict[int, GradientEdge], int]  # the gradient of each leaf that has curvature, and the loss's count


class Hessian:
    """Multiplies vectors by an objective's Hessian, without forming it. All ranks must make the same calls.

    Args:
        objective: Its module must be under `twice_differentiable`.
        graphs_to_keep: How many of this rank's batches keep their gradient's graph, which saves each product a forward
            and a backward pass.
    """

    def __init__(self, objective: Objective, graphs_to_keep: int = 0) -> None:
        self.objective = objective
        self.space = objective.space
        self.products = 0
        self.on_product: Callable[[int], object] = lambda products: None
        self._kept = objective.own_batches[:graphs_to_keep]
        self._graphs: dict[int, _Graph] = {}

    def __call__(self, vector: Tensor) -> Tensor:
        self.products += 1
        self.on_product(self.products)
        objective = self.objective
        parts = objective.for_leaves(vector)
        with failing_together():
            directions = [part.to(leaf) for part, leaf in zip(parts, objective.leaves, strict=True)]
            product = objective.zeros()
            count = sum(self._add_product(index, directions, product) for index in objective.own_batches)
        (pooled_count,) = objective.pool(count)
        return objective.pool_vector(product).div_(pooled_count)

    def release(self) -> None:
        self._graphs.clear()

    def _add_product(self, index: int, directions: Sequence[Tensor], product: Tensor) -> int:
        """Add the product with the Hessian of one batch's total, and return that batch's count."""
        edges, count = graph = self._graphs.get(index) or self._differentiate(index)
        if keep := index in self._kept:
            self._graphs[index] = graph
        if edges:
            seeds = [directions[position] for position in edges]
            parts = torch.autograd.grad([*edges.values()], self.objective.leaves, seeds, keep, allow_unused=True)
            self.objective.accumulate(product, parts)
        return count

    def _differentiate(self, index: int) -> _Graph:
        loss, gradients = self.objective.differentiate(index, create_graph=True)
        edges = {
            position: get_gradient_edge(gradient)  # an edge holds no gradient's memory
            for position, gradient in enumerate(gradients)
            if gradient is not None and gradient.requires_grad
        }
        return edges, loss.count
