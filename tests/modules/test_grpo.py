from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from datamodules import InputError
from datamodules.batching import Packer
from datamodules.ppo import Prompt
from datamodules.text import Conversation
from modules.grpo import GRPO
from modules.grpo.groups import group_advantages
from modules.grpo.rewards import mentions_number, right_number
from modules.rl.episodes import Episode
from modules.rl.weighted_rewards import WeightedRewards
from tests.peers import TRL_ON_CPU, adapter_gradients, save_moved_adapter

SIZE = 4
ROWS = [{"prompt": text} for text in ("Bob needs the", "Alice wants", "Bob needs no water")]


def prompt(ids=(1,)):
    return Prompt(0, Conversation("row 1", [{"role": "user", "content": "Hi"}], ()), {}, list(ids), 5)


def characters_unless_alice(prompts, completions, **_):
    """One group ties, and so is left out of our batch where there is no KL term."""
    return [1.0 if "Alice" in asked else float(len(text)) for asked, text in zip(prompts, completions, strict=True)]


@pytest.mark.parametrize(("kl_coef", "has_moved"), [(0, False), (0.3, False), (0.3, True)])
def test_the_loss_and_its_gradient_are_trls_on_its_samples(tiny, tmp_path, kl_coef, has_moved):
    module = GRPO(name=tiny(depth=2), group_size=SIZE, kl_coef=kl_coef, temperature=0.8)
    module.configure_model()
    save_moved_adapter(module, tmp_path / "adapter")
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)
    tokenizer = AutoTokenizer.from_pretrained(tiny(depth=2), padding_side="left")
    sampling = {"num_generations": SIZE, "max_completion_length": 6, "temperature": 0.8}
    config = GRPOConfig(str(tmp_path), per_device_train_batch_size=3 * SIZE, beta=kl_coef, **sampling, **TRL_ON_CPU)
    peer = GRPOTrainer(model, characters_unless_alice, config, Dataset.from_list(ROWS), processing_class=tokenizer)
    if kl_coef:
        model.delete_adapter("ref")  # TRL would take the loaded adapter for the reference, and ours is the base
    peer.current_gradient_accumulation_steps = 1
    model.train()
    inputs = peer._generate_and_score_completions([row for row in ROWS for _ in range(SIZE)])
    texts = tokenizer.batch_decode(inputs["completion_ids"], skip_special_tokens=True)
    rewards = characters_unless_alice([row["prompt"] for row in ROWS for _ in range(SIZE)], texts)
    kept = inputs["completion_mask"]
    kept[::3, 2:] = 0  # a random model seldom ends a reply
    inputs["num_items_in_batch"] = kept.sum()
    if has_moved:  # about a third of the ratios are then clipped
        inputs["old_per_token_logps"] = inputs["ref_per_token_logps"] + 0.2 * torch.randn(kept.shape)
    expected = peer.compute_loss(model, inputs)
    expected.backward()

    def tokens(name, row):
        return inputs[name][row][kept[row].bool()] if name in inputs else torch.empty(0)

    series = ("old_per_token_logps", "ref_per_token_logps", "values")
    episodes = [
        Episode(tokens("completion_ids", row).tolist(), "", True, True, reward, 0, *(tokens(n, row) for n in series))
        for row, reward in enumerate(rewards)
    ]
    asked = zip(inputs["prompt_ids"][::SIZE], inputs["prompt_mask"][::SIZE].bool(), strict=True)
    groups = module.learn_from("", episodes)
    batch = groups.batch(Packer(), [prompt(ids[mask].tolist()) for ids, mask in asked], range(3))
    loss = module.loss(batch)
    loss.mean.backward()
    assert groups.metrics["tied_groups"] == pytest.approx(1 / 3)
    assert (loss.metrics["clip_fraction"] > 0) == has_moved
    assert batch.text.targets.sequences <= (3 if kl_coef else 2) * SIZE
    assert loss.mean.item() == pytest.approx(expected.item(), abs=1e-4)
    torch.testing.assert_close(adapter_gradients(module.backbone.network), adapter_gradients(model), rtol=0, atol=1e-4)


def test_rloo_takes_the_mean_of_the_other_replies():
    assert group_advantages(torch.tensor([[1.0, 4.0, 7.0]]), "rloo").tolist() == [[1 - 5.5, 0, 7 - 2.5]]


def test_equal_rewards_have_no_advantage_whatever_their_mean_rounds_to():
    assert not group_advantages(torch.full((1, 7), 1e6 + 0.1), "group").any()


def test_a_cut_reply_pays_the_penalty(tiny):
    whole = Episode([5], "", True, True, 1.0, 0, *torch.empty(3, 0))
    module = GRPO(name=tiny(depth=2), group_size=2, baseline="rloo", missing_eos_penalty=3)
    assert module.learn_from("", [whole, replace(whole, finished=False)]).advantages.tolist() == [3, -3]


@pytest.mark.parametrize(
    ("reply", "answer", "right", "mentions"),
    [
        ("Ben has 7.", 7, 1, 1),
        ("7, yes 7.0", "7", 1, 1),
        ("17", 7, 0, 0),
        ("7.5", 7, 0, 0),
        ("-7", 7, 0, 0),
        ("It is 1,200.", 1200, 1, 1),
        ("3,7,9", 7, 0, 1),
        ("9-7", 7, 0, 1),
        ("seven", 7, 0, 0),
    ],
)
def test_a_reply_is_right_if_its_only_number_is(reply, answer, right, mentions):
    assert right_number([""], [reply], [answer]) == [right]
    assert mentions_number([""], [reply], [answer]) == [mentions]


def test_rewards_are_weighted_and_a_watched_one_adds_nothing():
    def length(prompts, completions):
        return map(len, completions)

    def ones(completions, **_):
        return [1] * len(completions)

    rewards = WeightedRewards.open([length, ones], [0.5, -2], [length], None, None, False)
    assert rewards([prompt()], ["rope"], [[1]]) == ([0], [{"length": 4, "ones": 1, "length_3": 4}])
    with pytest.raises(InputError, match="a number for each of the 2"):
        WeightedRewards.open([length, ones], [1], [], None, None, False)
