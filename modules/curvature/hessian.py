"""Products with the Hessian of a loss, by differentiating its gradient."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointFunction
from transformers import PreTrainedModel

from datamodules import InputError
from modules.lightning_internals import infer_batch_size
from modules.loss import Loss
from modules.ranks import failing_together, sum_over_ranks

LossFunction = Callable[[Any, Any], Tensor | Loss]  # (module, batch) to a mean, or to a sum and a count
_Graph = tuple[dict[int, GradientEdge], int]  # the gradient of each weight that has curvature, and the loss's count


class Hessian:
    """Multiplies vectors by a loss's Hessian, without forming it.

    H = Σ_b ∇² total_b / Σ_b count_b, over every rank's batches. A mean loss counts as its batch's size.

    Vectors are flat, on the host, and the same on all ranks, which must make the same calls.

    Args:
        module: Under `stand_ins` and `twice_differentiable`.
        loss: Gives the loss on a batch.
        weights: The leaves to differentiate by.
        batches: This rank's, which may be none.
        bf16: Compute under autocast.
    """

    def __init__(
        self, module: nn.Module, loss: LossFunction, weights: Sequence[Tensor], batches: Sequence[Any], bf16: bool
    ) -> None:
        self.module = module
        self.weights = weights
        self.bf16 = bf16
        self._loss = loss
        self.sizes = [weight.numel() for weight in weights]
        self.size = sum(self.sizes)
        self.device = weights[0].device
        self.dtype = torch.promote_types(weights[0].dtype, torch.float32)
        self.batches = [apply_to_collection(batch, Tensor, self._cast, allow_frozen=True) for batch in batches]
        self.graphs_to_keep = 0  # a kept graph saves each product a forward and a backward pass
        self.products = 0
        self.on_product: Callable[[int], object] = lambda products: None
        self._graphs: dict[int, _Graph] = {}

    def __call__(self, vector: Tensor) -> Tensor:
        self.products += 1
        self.on_product(self.products)
        with failing_together():
            vector = vector.to(self.device)
            product = torch.zeros_like(vector)
            count = sum(self._add_product(index, vector, product) for index in range(len(self.batches)))
        return sum_over_ranks(product).div_(int(sum_over_ranks(torch.tensor(count)))).cpu()

    def along(self, vector: Tensor) -> list[tuple[float, int]]:
        """Return, for each of this rank's batches, vᵀ H_b v of its own mean loss, and its count."""
        vector = vector.to(self.device)
        curvatures = []
        for index in range(len(self.batches)):
            count = self._add_product(index, vector, product := torch.zeros_like(vector))
            curvatures.append((float(product.mul_(vector).sum()) / count, count))
        return curvatures

    def loss(self, index: int) -> Loss:
        """Return the loss on one of this rank's batches. A loss that draws noise draws the same each time."""
        batch = self.batches[index]
        (torch.cuda if self.device.type == "cuda" else torch.default_generator).manual_seed(index)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            loss = self._loss(self.module, batch)
        if isinstance(loss, Loss):
            return loss
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(
                "The curvature's loss(module, batch) must return the mean loss, as a tensor of one number."
            )
        size = infer_batch_size(batch)
        return Loss(loss * size, size)

    @torch.no_grad()
    def mean_loss(self) -> float:
        """Return the mean loss over this rank's batches."""
        losses = list(map(self.loss, range(len(self.batches))))
        return sum(float(loss.total) for loss in losses) / sum(loss.count for loss in losses)

    def gradient(self) -> Tensor:
        """Return the gradient of the mean loss over every rank's batches, as a flat vector."""
        with failing_together():
            gradient = torch.zeros(self.size, dtype=self.dtype, device=self.device)
            count = 0
            for index in range(len(self.batches)):
                loss = self.loss(index)
                self._accumulate(gradient, torch.autograd.grad(loss.total, self.weights, allow_unused=True))
                count += loss.count
        return sum_over_ranks(gradient).div_(int(sum_over_ranks(torch.tensor(count)))).cpu()

    @contextmanager
    def shifted(self, shift: Tensor) -> Iterator[None]:
        """Move the weights by a flat vector inside the context, without writing to their memory."""
        self.release()
        centres = [weight.data for weight in self.weights]
        try:
            for weight, centre, part in zip(self.weights, centres, shift.split(self.sizes), strict=True):
                weight.data = (centre + part.to(self.device).view_as(centre)).to(centre.dtype)
            yield
        finally:
            for weight, centre in zip(self.weights, centres, strict=True):
                weight.data = centre

    def reaches(self, leaves: Collection[Tensor]) -> bool:
        """Return whether the loss on the first batch depends on any of these tensors."""
        wanted = set(map(id, leaves))
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            nodes = graph_nodes(self.loss(0).total) if self.batches else set()
        return any(id(getattr(node, "variable", None)) in wanted for node in nodes)

    def release(self) -> None:
        self._graphs.clear()

    def _add_product(self, index: int, vector: Tensor, product: Tensor) -> int:
        edges, count = graph = self._graphs.get(index) or self._differentiate(index)
        if keep := index < self.graphs_to_keep:
            self._graphs[index] = graph
        if edges:
            parts = vector.split(self.sizes)
            directions = [parts[edge].view_as(self.weights[edge]).to(self.weights[edge].dtype) for edge in edges]
            parts_of_product = torch.autograd.grad([*edges.values()], self.weights, directions, keep, allow_unused=True)
            self._accumulate(product, parts_of_product)
        return count

    def _accumulate(self, flat: Tensor, parts: Sequence[Tensor | None]) -> None:
        for total, part in zip(flat.split(self.sizes), parts, strict=True):
            if part is not None:
                total.view_as(part).add_(part)

    def _differentiate(self, index: int) -> _Graph:
        loss = self.loss(index)
        if not loss.total.requires_grad:
            raise InputError("The curvature's loss does not depend on the measured parameters. Is it detached?")
        gradients = torch.autograd.grad(loss.total, self.weights, create_graph=True, allow_unused=True)
        curved = [
            (index, gradient)
            for index, gradient in enumerate(gradients)
            if gradient is not None and gradient.requires_grad
        ]
        return {
            position: get_gradient_edge(derivative) for position, derivative in curved
        }, loss.count  # an edge holds no gradient's memory

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.weights[0].dtype) if tensor.is_floating_point() else tensor


def graph_nodes(output: Tensor) -> set[Any]:
    """Return every node of the autograd graph behind a tensor."""
    waiting: list[Any] = [output.grad_fn]
    seen = set()
    for node in waiting:
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen


@contextmanager
def twice_differentiable(module: nn.Module) -> Iterator[None]:
    """Set aside what has no second derivative: fused attention, compiled code, reentrant checkpoints, cuDNN's RNNs."""
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_without_reentrant_checkpoints())
        if any(isinstance(submodule, nn.RNNBase) for submodule in module.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))

        def override(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for submodule in module.modules():
            if vars(submodule).get("gradient_checkpointing"):  # the gradient's graph would keep what is recomputed
                override(submodule, "gradient_checkpointing", False)
            if isinstance(submodule, PreTrainedModel):
                attention = submodule.config._attn_implementation or ""
                if "flash" in attention or "flex" in attention:
                    override(submodule.config, "_attn_implementation", "eager")
        yield


@contextmanager
def _without_reentrant_checkpoints() -> Iterator[None]:
    """Make a reentrant checkpoint call its function directly, as `autograd.grad` cannot pass through it."""
    already_replaced = "apply" in vars(CheckpointFunction)
    if not already_replaced:
        CheckpointFunction.apply = lambda run, _, *inputs: run(*inputs)  # type: ignore[method-assign]
    try:
        yield
    finally:
        if not already_replaced:
            del CheckpointFunction.apply  # which uncovers the inherited one
