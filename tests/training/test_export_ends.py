"""Whatever is exported stops at the token that training ended its answers with."""

import json
import shutil

import pytest
import transformers

import plait
from plait.demonstration.pieces import word_tokenizer
from plait.models.chat.tokenizer import ChatTokenizer
from plait.recipe import load_recipe
from tests.support import tiny as support
from tests.support.cases import ComposedCase
from tests.support.runs import train_here


def ends_in(folder):
    ids = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    return ids if isinstance(ids, list) else [ids]


@pytest.fixture
def base(tiny, tmp_path):
    """A model whose configs stop at another token than its template's, and that template's token."""
    folder = shutil.copytree(tiny / "untied", tmp_path / "base")
    config = json.loads((folder / "config.json").read_text())
    config["eos_token_id"] = config["text_config"]["eos_token_id"] = 99
    (folder / "config.json").write_text(json.dumps(config))
    return folder, transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(
        "<end_of_utterance>"
    )


@pytest.mark.parametrize(
    ("saved", "lora"),
    [
        ({"eos_token_id": 99, "do_sample": True, "top_k": 7}, False),
        ({"eos_token_id": [99, 98], "_from_model_config": True}, True),
        # transformers reads this, but refuses to save it.
        ({"eos_token_id": 99, "temperature": 0.5}, False),
        (None, False),
    ],
)
def test_the_end_joins_the_bases_own(tiny, base, tmp_path, saved, lora):
    folder, end = base
    (file := folder / "generation_config.json").unlink()
    if saved:
        file.write_text(json.dumps(saved))
    keys = [f"model.pretrained={folder}", *["model.lora.rank=2"] * lora]
    train_here(load_recipe(support.recipe(tiny, run := tmp_path / "run", "two_rows"), keys))
    for exported in (run / "model", plait.export(run), *[run / "adapter"] * lora):
        assert ends_in(exported)[0] == 99 and end in ends_in(exported)
        written = json.loads((exported / "generation_config.json").read_text())
        assert all(written[key] == saved[key] for key in saved or () if key in ("top_k", "temperature"))
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(run / "model")
    assert end in loaded.generation_config.eos_token_id


def test_generation_stops_there_in_a_model_that_was_exported_without_it(base):
    folder, end = base
    (folder / "generation_config.json").write_text('{"eos_token_id": 99}')
    model = plait.load(folder)
    inputs = model.prepare({"messages": [{"role": "user", "content": "goat"}]})
    ids = model.generate(**inputs, max_new_tokens=5, sequence_bias={(end,): 100.0})
    assert ids[0, inputs["input_ids"].shape[1] :].tolist() == [end]


def test_the_token_that_ends_a_call_stops_generation_too():
    tokenizer = word_tokenizer([], ["<eot>", "<eom>", "<eos>"], eos_token="<eos>")
    template = (
        "{{ tools | tojson if tools }}{% for turn in messages %}{{ turn.role }}: {{ turn.content }}"
        "{{ (turn.tool_calls | tojson) + '<eom>' if turn.tool_calls else '<eot>' }}\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    ids = ChatTokenizer(tokenizer, template, "<image>", strings_only=True).end_ids
    assert tokenizer.convert_ids_to_tokens(ids) == ["<eot>", "<eom>", "<eos>"]


def test_a_composed_export_names_its_end(omni, tmp_path):
    train_here(ComposedCase("model.lora.rank=2", "one_row").recipe(omni, tmp_path))
    end = plait.load(tmp_path).tokenizer.convert_tokens_to_ids("<|end|>")
    assert ends_in(tmp_path / "model") == ends_in(tmp_path / "adapter") == [end]
