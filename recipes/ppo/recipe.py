"""The subcommands of `python -m recipes.ppo`."""

from typing import ClassVar

from datamodules.ppo import PromptDataModule
from modules.ppo import PPO
from recipes.ppo.flags import unused_flags
from recipes.runtime.on_policy import OnPolicyRecipe


class PPORecipe(OnPolicyRecipe):
    """Raise the reward of a language model's replies, while keeping it near where it started."""

    module_type = PPO
    data_type = PromptDataModule
    unused_flags = staticmethod(unused_flags)
    own_series: ClassVar = {
        "update_kl": "KL within a round",
        "explained_variance": "explained variance",
        "policy_loss": "policy loss",
        "value_loss": "value loss",
    }
