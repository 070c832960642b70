"""The LightningModule that raises a language model's likelihood of chosen replies over rejected ones."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from datamodules.batching import Share
from datamodules.dpo.batches import PairBatch, pair_key
from modules.backbone import Backbone
from modules.dpo.objective import LossType, Objective, PairScores
from modules.dpo.reference import StoredLogProbs, pair_log_probs
from modules.dpo.replies import ReplyComparison, reply_greedily
from modules.loss import Loss
from modules.ranks import gather_in_order
from modules.training.loss import NotFinite
from modules.training.policy import Policy


class DPO(Policy):
    """Direct preference optimisation. Under full tuning the reference scores each pair once, and is not kept.

    Args:
        beta: The implicit reward is this times the log-ratio to the reference. More keeps the model nearer to that.
        loss_type: `sigmoid` is DPO's loss. `sigmoid_norm` divides each log-ratio by the reply's length, and so wants a
            beta of 2 or more. `ipo` divides too, and squares the distance of their difference from 1 / (2 beta).
        label_smoothing: The share of pairs that are taken to be labelled the wrong way round.
        lr: The peak learning rate. By default 1e-4 for an adapter, and 1e-6 for full tuning.
    """

    recipe = "dpo"

    def __init__(
        self,
        beta: float = 0.1,
        loss_type: LossType = "sigmoid",
        label_smoothing: float = 0.0,
        lr: float | None = None,
        **kwargs: Any,
    ) -> None:
        default = 1e-6 if kwargs.get("tuning") == "full" else 1e-4
        super().__init__(lr=default if lr is None else lr, **kwargs)
        self.objective = Objective(beta, loss_type, label_smoothing)
        self.scored: dict[str, PairScores] = {}  # by split, from the latest evaluation
        self.replies: dict[str, ReplyComparison] = {}  # by split, from an evaluation outside training
        self._stored = StoredLogProbs()
        self._batches: list[list[Any]] = []

    def forward(self, batch: PairBatch) -> PairScores:
        """Return each reply's log-probability under the policy and under the reference, and its length."""
        if self.tuning == "full":
            reference_log_probs = self._stored.of(batch)
        else:
            with torch.no_grad(), self._reference() as reference:
                reference_log_probs = pair_log_probs(reference, batch)
            torch.clear_autocast_cache()  # it holds casts of trained weights without their gradients
        targets = batch.text.targets
        lengths = targets.totals(torch.ones_like(targets.tokens)).view(-1, 2)
        return PairScores(pair_log_probs(self.backbone, batch), reference_log_probs, lengths)

    def loss(self, batch: PairBatch) -> Loss:
        return self.objective.loss(self(batch))

    def keep_reference(self, dtype: torch.dtype) -> None:
        if self.tuning != "full":
            super().keep_reference(dtype)

    def setup(self, stage: str) -> None:
        """Under full tuning, have the reference score all pairs before the policy takes its place in memory."""
        if self.tuning != "full" or stage == "predict":
            return
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        unscored = [
            pairs for pairs in data.encoded.values() if any(pair_key(pair) not in self._stored for pair in pairs)
        ]
        loaders = [data.loader(pairs, data.collate(), data.count) for pairs in unscored]  # batched as in evaluation
        if loaders:
            self._store(share.batch for loader in loaders for share in loader)

    def loss_batches(self, fixed: Sequence[PairBatch]) -> Sequence[PairBatch]:
        if self.tuning == "full" and not all(key in self._stored for batch in fixed for key in batch.keys):
            self._store(fixed)
        return fixed

    def validation_step(self, share: Share[PairBatch]) -> None:
        scores = self(share.batch)
        by_pair = torch.stack([scores.log_probs, scores.reference_log_probs, scores.lengths], 1)
        self._batches.append(by_pair[: share.size].tolist())

    def test_step(self, share: Share[PairBatch]) -> None:
        self.validation_step(share)

    def on_validation_epoch_end(self) -> None:
        self._evaluate("val")

    def on_test_epoch_end(self) -> None:
        self._evaluate("test")

    def _evaluate(self, split: str) -> None:
        by_pair: Tensor = torch.tensor(gather_in_order(self._batches))
        self._batches = []
        if not len(by_pair) or self.trainer.sanity_checking:
            return
        if not by_pair.isfinite().all():
            raise NotFinite(f"{split}/loss")
        self.scored[split] = PairScores(*by_pair.unbind(1))
        if self.trainer.state.fn != "fit":
            self._compare_replies(split)
            return
        loss = self.objective.loss(self.scored[split])
        for name, total in ({"loss": loss.total} | loss.metrics).items():
            on_bar = name in ("loss", "accuracy")
            self.log(f"val/{name}", total.item() / loss.count, prog_bar=on_bar, sync_dist=True, reduce_fx="max")

    def _compare_replies(self, split: str) -> None:
        prompts, batches = self.trainer.datamodule.prompts_to_reply_to(split)  # type: ignore[attr-defined]
        if not prompts:
            return
        with self.trainer.precision_plugin.forward_context():
            replies = reply_greedily(self.backbone, self.chat, batches)
            with self._reference() as reference:
                self.replies[split] = ReplyComparison(prompts, replies, reply_greedily(reference, self.chat, batches))

    def _store(self, own_batches: Iterable[PairBatch]) -> None:
        with self._reference() as reference, self.trainer.precision_plugin.forward_context():
            self._stored.add(reference, own_batches)

    @contextmanager
    def _reference(self) -> Iterator[Backbone]:
        """Yield the reference. Under full tuning each rank loads it whole, in the policy's precision, for the while."""
        if self.tuning == "full":
            with torch.random.fork_rng(devices=[]):
                model = self.source.load_base(self.loading_dtype).requires_grad_(False)
            yield Backbone(model, None).eval().to(self.trainer.strategy.root_device)
        else:
            backbone, as_reference = self.as_reference()
            with as_reference:
                yield backbone
