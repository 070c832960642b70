"""The subcommands of `python -m recipes.grpo`."""

from typing import ClassVar

from datamodules.grpo import GroupDataModule
from modules.grpo import GRPO
from recipes.grpo.flags import unused_flags
from recipes.runtime.on_policy import OnPolicyRecipe


class GRPORecipe(OnPolicyRecipe):
    """Raise the reward of a language model's replies, by comparing several replies to each prompt."""

    module_type = GRPO
    data_type = GroupDataModule
    unused_flags = staticmethod(unused_flags)
    own_series: ClassVar = {"tied_groups": "share of tied groups", "token_kl": "KL term, nats a token"}

    def prefers_cpu_bf16(self) -> bool:
        return True
