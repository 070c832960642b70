"""Whether a reasoning model's replies begin with a thought follows its training, through checkpoints and exports."""

from pathlib import Path

import trl
from transformers import AutoConfig, AutoTokenizer

from modules.sft import SFT
from random_models import save_random_model
from recipes.sft import SFTRecipe
from tests.runs import UNWATCHED, run

ASKED = [{"role": "user", "content": "Rope?"}]
OPEN, EMPTY = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"


def prompt(name, **options):
    return SFT(name=str(name), **options).chat.template.render_prompt(ASKED)


def test_a_run_on_thoughts_exports_a_model_that_thinks(tiny, write_rows, tmp_path):
    template = (Path(trl.__file__).parent / "chat_templates/qwen3_5_nothink.jinja").read_text("utf-8")
    base = save_random_model(tmp_path / "base", AutoConfig.from_pretrained(tiny(depth=1)), template)
    path = write_rows([{"messages": [*ASKED, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}]}])
    folder = tmp_path / "run"
    run("sft", "fit", folder, "--model.name", base, "--data.path", path, "--data.val_fraction=0", *UNWATCHED)
    SFTRecipe.call(["export", f"--run_dir={folder}", "--merge=true", f"--output={tmp_path / 'merged'}"])

    assert prompt(base).endswith(EMPTY)
    assert prompt(base, thinking=True).endswith(OPEN)
    for export in (folder / "export", tmp_path / "merged"):
        assert prompt(export).endswith(OPEN)
        assert prompt(export, thinking=False).endswith(EMPTY)
        tokenizer = AutoTokenizer.from_pretrained(export)
        assert tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False).endswith(OPEN)
