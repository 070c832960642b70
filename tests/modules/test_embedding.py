import json

import pytest
import torch
from transformers import AutoModel, BertConfig

from datamodules import InputError
from modules.embedding import Embedder
from random_models import VOCABULARY, make_tokenizer

TEXTS = ["Bob needs rope, and water for the night.", "Salt."]
POOLINGS = {
    "cls_token": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max_tokens": lambda states: states.amax(0),
    "mean_tokens": lambda states: states.mean(0),
    None: lambda states: states.mean(0),
}


@pytest.mark.parametrize("declared", POOLINGS)
def test_states_are_pooled_as_the_model_declares_or_else_by_their_mean(declared, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model, tokenizer = AutoModel.from_config(BertConfig(vocab_size=VOCABULARY, **sizes)).eval(), make_tokenizer(None)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    if declared:
        modules = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
        ]
        (tmp_path / "modules.json").write_text(json.dumps(modules))
        modes = {f"pooling_mode_{mode}": mode == declared for mode in POOLINGS if mode}
        (tmp_path / "1_Pooling").mkdir()
        (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 8, **modes}))
    with torch.no_grad():
        states = [model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0] for text in TEXTS]
    expected = torch.stack([POOLINGS[declared](each) for each in states])
    torch.testing.assert_close(torch.from_numpy(Embedder(str(tmp_path))(TEXTS)), expected)


def test_a_folder_without_a_model_ends_in_a_message(tmp_path):
    with pytest.raises(InputError, match="Cannot load the model"):
        Embedder(str(tmp_path))
