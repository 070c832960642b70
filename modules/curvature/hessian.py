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
        product, count = self._multiply(vector, self.objective.own_batches)
        (pooled_count,) = self.objective.pool(count)
        return self.objective.pool_vector(product).div_(pooled_count)

    def along(self, vector: Tensor) -> list[tuple[float, int]]:
        """Return, for each batch, vᵀ H_b v of its own mean loss, and its count. This needs a single process."""
        curvatures = []
        for index in self.objective.own_batches:
            product, count = self._multiply(vector, [index])
            curvatures.append((self.space.dot(product.cpu(), vector) / count, count))
        return curvatures

    def release(self) -> None:
        self._graphs.clear()

    def _multiply(self, vector: Tensor, indices: Sequence[int]) -> tuple[Tensor, int]:
        """Return the sum of these batches' products, for the Hessians of their totals, and the sum of their counts."""
        objective = self.objective
        parts = objective.for_leaves(vector)
        with failing_together():
            directions = [part.to(leaf) for part, leaf in zip(parts, objective.leaves, strict=True)]
            product = objective.zeros()
            return product, sum(self._add_product(index, directions, product) for index in indices)

    def _add_product(self, index: int, directions: Sequence[Tensor], product: Tensor) -> int:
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
