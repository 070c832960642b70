"""PPO's policy with a loss that needs no sampling."""

from modules import SFT
from modules.ppo.policy import Policy


class SupervisedPolicy(Policy):
    recipe = "sft"
    loss = SFT.loss
