"""Our scores and their grouped intervals as torchmetrics `Metric`s, for use in any LightningModule.

Each collects its items over batches and ranks, and `compute` hands them to this package's function for that score. The
result is a dict of floats for `log_dict`: `<name>`, `<name>_low` and `<name>_high`. It is empty if the score is
undefined, as it is without any item. All ranks must call `compute` together.

`groups` names each item's group (a conversation, a story) by a string or an integer. A group may span batches and
ranks. Without `groups`, each item is independent.
"""

from abc import abstractmethod
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from datamodules.errors import InputError
from modules.evaluation.accuracy import measure_accuracy
from modules.evaluation.classification import measure_macro_auroc, measure_macro_f1
from modules.evaluation.means import Bounds, mean_with_interval
from modules.evaluation.paired import paired_difference

Values = Tensor | np.ndarray | Sequence[Any]
Groups = Tensor | np.ndarray | Sequence[str | int]

_UNGROUPED = -1  # no group's id is negative


class GroupedMetric(Metric):
    """A metric whose interval needs every item with its group, so that it cannot be kept as a running sum.

    An item is stored as its batch's number, its group's id and its values. The values are the bits of float64s, held
    as int64, since casting a module to bf16 leaves integers alone. None of this enters a `state_dict`.

    Args:
        name: The result's key.
        width: The number of values in an item.
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    is_differentiable = False
    full_state_update = True  # so that `update_count` also numbers the batches that come through `forward`
    items: Any  # a list of flat tensors, or while the ranks are synchronised, one tensor

    def __init__(self, name: str, width: int, **kwargs: Any) -> None:
        # With a cached result, a rank that has had no update since would leave the others waiting for its items.
        defaults: dict[str, Any] = {"compute_with_cache": False, "dist_sync_fn": _gather_items}
        super().__init__(**defaults | kwargs)
        self.name = name
        self.width = width
        self.add_state("items", default=[], dist_reduce_fx="cat")

    @abstractmethod
    def score(self, values: Tensor, groups: list[int]) -> dict[str, float]:
        """Return the result for all items, given their values, [items, width], and their groups."""

    def add_items(self, columns: Sequence[Values], groups: Groups | None) -> None:
        """Store a batch. Each column is [items] or [items, several values]."""
        tensors = [_as_float64(column) for column in columns]
        count = len(tensors[0])
        group_ids = [_UNGROUPED] * count if groups is None else _group_ids(groups)
        lengths = {len(tensor) for tensor in tensors} | {len(group_ids)}
        if len(lengths) > 1:
            raise InputError(f"{self.name}: the arguments of `update` differ in length: {sorted(lengths)}.")
        if not count:
            return
        values = torch.column_stack(tensors)
        if values.shape[1:] != (self.width,):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
            raise InputError(f"{self.name}: `update` needs {self.width} values an item, and got the shapes {shapes}.")
        batch_numbers = torch.full((count,), self.update_count)
        rows = torch.column_stack([batch_numbers, torch.tensor(group_ids), values.contiguous().view(torch.int64)])
        self.items.append(rows.flatten().to(self.device))

    def compute(self) -> dict[str, float]:
        """Return the score of all ranks' items, with its 95% interval.

        Items are taken batch by batch, and within a batch rank by rank, which is the order in which one process gets
        them from a `WindowLoader`. Another order changes only which resamples F1 and AUROC draw for their intervals.
        """
        if not len(self.items):
            return {}
        stored = self.items if isinstance(self.items, Tensor) else torch.cat(self.items)
        rows = stored.cpu().view(-1, 2 + self.width)
        rows = rows[rows[:, 0].argsort(stable=True)]
        groups_of_one = -1 - torch.arange(len(rows))
        groups = torch.where(rows[:, 1] == _UNGROUPED, groups_of_one, rows[:, 1])
        return self.score(rows[:, 2:].contiguous().view(torch.float64), groups.tolist())


class GroupedAccuracy(GroupedMetric):
    """Accuracy with Wilson's interval, widened because items of one group tend to be right or wrong together."""

    higher_is_better = True

    def __init__(self, name: str = "accuracy", **kwargs: Any) -> None:
        super().__init__(name, width=1, **kwargs)

    def update(self, correct: Values, *, groups: Groups | None = None) -> None:
        """Add a batch. `correct` is [items], from 0 to 1, so that a tie may count as half a hit."""
        hits = _as_float64(correct)
        if ((hits < 0) | (hits > 1)).any():
            raise InputError(f"{self.name}: `update` takes whether each item is right, as in `predicted == target`.")
        self.add_items([hits], groups)

    def score(self, values: Tensor, groups: list[int]) -> dict[str, float]:
        return measure_accuracy(values[:, 0].tolist(), groups).results(self.name)


class GroupedMean(GroupedMetric):
    """A mean with Student's interval over the groups.

    Args:
        name: The result's key.
        bounds: The least and the greatest value that an item can have. Without them, one group, or groups that are all
            alike, give no interval.
    """

    def __init__(self, name: str = "mean", bounds: Bounds | None = None, **kwargs: Any) -> None:
        super().__init__(name, width=1, **kwargs)
        self.bounds = bounds

    def update(self, values: Values, *, groups: Groups | None = None) -> None:
        """Add a batch of values, [items]."""
        self.add_items([values], groups)

    def score(self, values: Tensor, groups: list[int]) -> dict[str, float]:
        return mean_with_interval(self.name, values[:, 0].tolist(), groups, self.bounds)


class PairedDifference(GroupedMetric):
    """The mean of one method's score less another's on the same items, with Student's interval over the groups.

    Args:
        name: The result's key.
        bounds: The least and the greatest score that either method can get, such as (0, 1) for right or wrong.
    """

    def __init__(self, name: str = "difference", bounds: Bounds | None = None, **kwargs: Any) -> None:
        super().__init__(name, width=2, **kwargs)
        self.bounds = bounds

    def update(self, first: Values, second: Values, *, groups: Groups | None = None) -> None:
        """Add a batch of both methods' scores, each [items]."""
        self.add_items([first, second], groups)

    def score(self, values: Tensor, groups: list[int]) -> dict[str, float]:
        first, second = values.T.tolist()
        return paired_difference(self.name, first, second, groups, self.bounds)


class GroupedAUROC(GroupedMetric):
    """AUROC with Wilson's interval, from resampling the groups.

    With two classes it is that of class 1. With more it is the mean over the classes that occur, each against the rest.
    """

    higher_is_better = True

    def __init__(self, name: str = "auroc", num_classes: int = 2, **kwargs: Any) -> None:
        super().__init__(name, width=num_classes + 1, **kwargs)
        self.num_classes = num_classes

    def update(self, preds: Values, target: Values, *, groups: Groups | None = None) -> None:
        """Add a batch of logits, [items, classes], and true classes. Of two classes, any score for class 1 will do."""
        logits = _as_float64(preds)
        if logits.ndim == 1:
            logits = torch.column_stack([torch.zeros_like(logits), logits])
        self.add_items([logits, _as_classes(self.name, target, self.num_classes)], groups)

    def score(self, values: Tensor, groups: list[int]) -> dict[str, float]:
        [auroc] = measure_macro_auroc(values[None, :, :-1], values[:, -1].long(), groups)
        return auroc.results(self.name) if auroc else {}


class GroupedF1(GroupedMetric):
    """F1 with Wilson's interval, from resampling the groups.

    With two classes it is that of class 1. With more it is the mean over the classes that occur or are predicted.
    """

    higher_is_better = True

    def __init__(self, name: str = "f1", num_classes: int = 2, **kwargs: Any) -> None:
        super().__init__(name, width=2, **kwargs)
        self.num_classes = num_classes

    def update(self, preds: Values, target: Values, *, groups: Groups | None = None) -> None:
        """Add a batch of predicted classes, [items], or of logits, [items, classes], and the true classes."""
        predicted = _as_float64(preds)
        if predicted.shape[1:] == (self.num_classes,):
            predicted = predicted.argmax(1)
        self.add_items([_as_classes(self.name, classes, self.num_classes) for classes in (predicted, target)], groups)

    def score(self, values: Tensor, groups: list[int]) -> dict[str, float]:
        predicted, truth = values.long().unbind(1)
        [f1] = measure_macro_f1(predicted[None], truth, groups, self.num_classes)
        return f1.results(self.name) if f1 else {}


def _as_float64(values: Values) -> Tensor:
    """Copy to the host first, since not every accelerator has float64."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
    return torch.atleast_1d(torch.as_tensor(values, dtype=torch.float64))


def _as_classes(name: str, values: Values, num_classes: int) -> Tensor:
    classes = _as_float64(values)
    is_class = torch.isin(classes, torch.arange(num_classes, dtype=torch.float64))
    if not is_class.all():
        wrong = classes[~is_class][0].item()
        raise InputError(f"{name}: a class is a whole number below `num_classes={num_classes}`, not {wrong:g}.")
    return classes


def _group_ids(groups: Groups) -> list[int]:
    """Hash each group's name to 63 bits. Unlike Python's own `hash`, this gives the same id on every rank."""
    ids = []
    for group in groups.tolist() if isinstance(groups, Tensor | np.ndarray) else groups:
        name = group.item() if isinstance(group, Tensor | np.generic) else group
        digest = blake2b(repr(name).encode(), digest_size=8).digest()
        ids.append(int.from_bytes(digest) >> 1)
    return ids


def _gather_items(items: Tensor, group: Any = None) -> list[Tensor]:
    """Gather every rank's items, also from a rank that has none or whose metric was never moved to its GPU."""
    items = items.long()  # torchmetrics stands in for an empty list with an empty tensor of floats
    if distributed.get_backend(group) == "nccl":
        items = items.cuda()
    return gather_all_tensors(items, group)
