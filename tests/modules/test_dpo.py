import math
import re

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from datamodules import InputError
from datamodules.dpo import DPODataModule
from modules.dpo import DPO
from modules.dpo.objective import Objective, PairScores
from tests.peers import TRL_ON_CPU, adapter_gradients, save_moved_adapter

SAID = [("Bob needs?", "the rope and the water", "salt"), ("Bob needs?", "the rope", "the salt"), ("Hi", "it is", "no")]
PAIRS = [
    {
        "prompt": [{"role": "user", "content": prompt}],
        "chosen": [{"role": "assistant", "content": chosen}],
        "rejected": [{"role": "assistant", "content": rejected}],
    }
    for prompt, chosen, rejected in SAID
]


@pytest.mark.parametrize("loss_type", ["sigmoid", "sigmoid_norm", "ipo"])
def test_the_loss_and_its_gradient_are_trls(tiny, tmp_path, write_rows, loss_type):
    module = DPO(name=tiny(depth=2), loss_type=loss_type, beta=0.7)
    module.configure_model()
    save_moved_adapter(module, tmp_path / "adapter")
    data = DPODataModule(module.chat, path=str(write_rows(PAIRS)), val_fraction=0)
    data.setup("fit")
    loss = module.loss(data.collate()(data.encoded["train"]))
    loss.mean.backward()

    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)
    config = DPOConfig(str(tmp_path), loss_type=[loss_type], beta=0.7, **TRL_ON_CPU)
    tokenizer = AutoTokenizer.from_pretrained(tiny(depth=2))
    peer = DPOTrainer(model, args=config, train_dataset=Dataset.from_list(PAIRS), processing_class=tokenizer)
    model.delete_adapter("ref")  # TRL would take the loaded adapter for the reference, and ours is the base
    expected = peer.compute_loss(model.train(), peer.data_collator(list(peer.train_dataset)))
    expected.backward()
    assert module.objective.rewards(module(data.collate()(data.encoded["train"]))).abs().max() > 0.01
    assert loss.mean.item() == pytest.approx(expected.item(), abs=1e-4)
    torch.testing.assert_close(adapter_gradients(module.backbone.network), adapter_gradients(model), rtol=0, atol=1e-4)


def test_a_smoothed_loss_is_the_one_worked_out_on_paper():
    # The margin is 0.5 (2 + 2 log 3 - 2) = log 3, so the chosen reply wins with probability 3/4.
    scores = PairScores(torch.tensor([[2 * math.log(3) - 5, -4]]), torch.tensor([[-7.0, -6]]), torch.tensor([[3, 9]]))
    loss = Objective(0.5, "sigmoid", 0.1).loss(scores)
    assert loss.total.item() == pytest.approx(-0.9 * math.log(3 / 4) - 0.1 * math.log(1 / 4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [((0, "sigmoid", 0), "above 0"), ((1, "sigmoid", 0.5), "under 0.5"), ((1, "ipo", 0.1), "no labels to smooth")],
)
def test_settings_that_give_no_loss_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Objective(*settings)


def test_conversations_are_scored_from_the_first_turn_in_which_they_differ(chat, write_rows):
    def side(*replies):
        turns = [(("user", "Go on."), ("assistant", reply)) for reply in replies]
        return [{"role": role, "content": text} for turn in turns for role, text in turn]

    path = write_rows([{"chosen": side("Hello", "rope", "Bye"), "rejected": side("Hello", "salt", "Bye")}])
    data = DPODataModule(chat, path=str(path), val_fraction=0)
    data.setup("fit")
    scored = [re.findall(r"⟦(\w+)", data.encoder.show(each)) for each in data.encoded["train"][0]]
    assert scored == [["rope", "Bye"], ["salt", "Bye"]]
