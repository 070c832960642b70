"""Linear probes on every layer during training."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from callbacks.host import Host
from callbacks.instrument import Instrument
from datamodules.errors import InputError, require_at_least
from modules.probing import Fitter, Probes, choose_layers, probe_layers, score_baselines
from modules.probing.hooked import Forward
from modules.probing.survey import DEFAULT_PCA
from modules.probing.texts import ProbeData, tokenise_probe_data

_HEADLINE_LABELS = 2


class LayerProbes(Instrument):
    """Logs how well each layer's states tell each label, under `probes/`, for any LightningModule.

    Args:
        every_n_steps: Optimiser steps between measurements. 0 for none.
        data: A `ProbeSet`, or a labelled file. By default, what `probe_set()` of the data module or of the module
            returns.
        layers: The blocks to read, by default all that train. In a module of your own, also names of submodules.
        forward: In a module of your own, `forward(module, inputs)`, if calling it will not do.
        folds: Cross-validate over this many folds of groups. 1 holds out a quarter of them.
        pca: For each k, a control that sees only the first k principal components.
        seed: Seeds the split and the permuted labels.
        batch_size: Examples in a forward pass.
        time_budget: In place of `every_n_steps`, the share of the time to spend measuring, such as 0.05.
        prefix: Another start for the keys, so that two can run together.
        tokenizer: For data that is text. By default the trainer's or the module's, or the one saved with the model.
    """

    name = "probes"

    def __init__(
        self,
        every_n_steps: int = 100,
        data: ProbeData | None = None,
        layers: list[int] | list[str] | None = None,
        forward: Forward | None = None,
        folds: int = 1,
        pca: int | Sequence[int] = DEFAULT_PCA,
        seed: int = 0,
        batch_size: int = 16,
        time_budget: float | None = None,
        prefix: str | None = None,
        tokenizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(every_n_steps, time_budget, prefix)
        pca = [pca] if isinstance(pca, int) else pca
        require_at_least(1, self.name, folds=folds, batch_size=batch_size, pca=min(pca, default=None))
        fitter = Fitter(**kwargs)
        self.data = data
        self.tokenizer = tokenizer
        self.layers = layers
        self.forward = forward
        self.batch_size = batch_size
        self.settings: dict[str, Any] = asdict(fitter) | {"pca": [*pca]}
        self.split: dict[str, Any] = {"folds": folds, "seed": seed}
        self.probes: Probes | None = None  # the latest
        self._untrained: dict[str, float] = {}

    def prepare(self, host: Host) -> None:
        data = host.probe_set() if self.data is None else self.data
        if not isinstance(data, ProbeData):
            raise InputError("There is nothing to probe. Give LayerProbes data=ProbeSet(...), or a labelled file.")
        self._data = tokenise_probe_data(host.module, data, self.tokenizer or host.tokenizer)
        self._layers = choose_layers(host.module, self.layers)
        self._baselines = score_baselines(self._data, **self.split)

    def measure(self, host: Host) -> dict[str, float]:
        settings: dict[str, Any] = self.settings | self.split | {"baselines": self._baselines}
        try:
            survey = probe_layers(
                host.module, self._data, self._layers, self.forward, self.batch_size, host.precision(), **settings
            )
        except FloatingPointError as error:
            rank_zero_warn(f"No probes are logged at step {host.step}: {error}.")
            self.probes = None
            return {}
        self.probes = survey.probes
        results = survey.results
        if host.is_training and not host.step:
            self._untrained = _accuracies(results)
        before = {key.removesuffix("accuracy"): value for key, value in self._untrained.items() if key in results}
        return results | {f"{layer}control/untrained": value for layer, value in before.items()}

    def headline(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return the first labels' best accuracies."""
        best: dict[str, float] = {}
        for key, accuracy in metrics.items():
            if match := re.fullmatch(r"probes/(.+)/layer_\d+/accuracy", key):
                name = f"probe {match[1]}"
                best[name] = max(accuracy, best.get(name, 0.0))
        return dict(list(best.items())[:_HEADLINE_LABELS])

    def recall(self, history: Mapping[int, dict[str, float]]) -> None:
        super().recall(history)
        first = {key.replace(self.prefix, self.name, 1): value for key, value in history.get(0, {}).items()}
        self._untrained = _accuracies(first)

    def forget_latest(self) -> None:
        self.probes = None

    def state_dict(self) -> dict[str, Any]:
        return {"untrained": self._untrained, "settings": self._signature} if self._untrained else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the untrained model's scores, unless they were taken under other settings and so are no control."""
        self._untrained = state["untrained"] if state["settings"] == self._signature else {}

    @property
    def _signature(self) -> str:
        return repr((self.settings, self.split, self.layers))


def _accuracies(metrics: Mapping[str, float]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if key.endswith("/accuracy")}
