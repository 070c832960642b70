"""PPO's policy with a loss that needs no sampling."""

from modules import SFT
from modules.ppo import PPO


class SupervisedPolicy(PPO):
    recipe = "sft"
    loss = SFT.loss
