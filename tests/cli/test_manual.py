"""The manual's commands and examples run, and what it says of the settings is so."""

import importlib.util
import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from plait.cli.main import app
from plait.recipe import load_recipe, plain_recipe
from tests.support.checkout import ROOT
from tests.support.models.encoders import noise

DOCS = ROOT / "docs"
GUIDES = DOCS / "guides"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(text):
    return [shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("plait ")]


@pytest.mark.slow
def test_the_guides_run_from_top_to_bottom(tiny, tmp_path, monkeypatch):
    """With a small model in the hub's place."""
    monkeypatch.chdir(tmp_path)
    noise((40, 30), 0).save("goat.png")
    listed = [
        block
        for name in ("fine-tuning", "scaling-out", "watching")
        for block in blocks(GUIDES / f"{name}.md")
    ]
    names, said = {}, ""
    for language, text in listed:
        if language == "yaml":
            recipe = text.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(tiny / "deep"))
            (tmp_path / "recipe.yaml").write_text(
                recipe + "parallel: {device_type: auto, microbatch_tokens: 256}\n"
            )
        elif language == "json":
            (tmp_path / "train.jsonl").write_text(text * 16)
        elif language == "python":
            exec(text, names)
        for command in commands(text):
            result = CliRunner().invoke(app, command, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            said += result.output
    assert "Passed: all of" in said and len(names["losses"]) == 2
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_parse(page):
    for words in (words for language, text in blocks(page) if language == "sh" for words in commands(text)):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("plait", words)


def test_the_reference_is_what_the_settings_give():
    spec = importlib.util.spec_from_file_location("reference", DOCS / "reference" / "generate_recipe.py")
    spec.loader.exec_module(reference := importlib.util.module_from_spec(spec))
    assert reference.page() == reference.PAGE.read_text("utf-8"), "run make reference"


def test_the_keys_that_newcomers_are_sent_to_exist():
    model, layout = {"pretrained": "a/b", "lora": {}}, {"backbone": {}}
    recipe = {"model": model, "data": {"path": "a/b"}, "parallel": {"layout": layout}, "output": "."}
    keys = re.findall(r"`(\w+(?:\.\w+)+)[`=]", (GUIDES / "coming-from.md").read_text("utf-8"))
    for key in set(keys) - {"dataset_info.json"}:
        section = plain_recipe(load_recipe(recipe))
        for name in key.split("."):
            assert name in section, key
            section = section[name]
