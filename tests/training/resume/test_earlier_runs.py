"""A run that plait 0.1.0 began resumes if its rows train as they did, and is otherwise told how to go on."""

import json
import shutil
import tarfile

import pyarrow
import pytest
from pyarrow import parquet

import plait
from plait.checkpoint.manifest import read_manifest
from plait.core.errors import PlaitError
from plait.core.sampler.batches import Batches
from plait.data.dataset import open_dataset
from plait.data.formats import chat as chat_layout
from plait.data.samples import SampleReader
from plait.models.registry import open_model
from plait.recipe import ModelSettings, load_recipe
from plait.training.resume import earlier_runs
from plait.training.resume.earlier_processor import as_trained
from plait.training.resume.earlier_rows import row_change
from plait.training.resume.stored_run import load_resuming
from tests.checkpoint.test_checkpoints import FIXTURE
from tests.data.saving import CONTAINERS, as_jsonl, as_parquet, picture, save
from tests.models.test_stock_media import edited
from tests.support.data.media_rows import opened, reader_of
from tests.support.data.videos import save_video
from tests.support.models.families import FAMILIES, save_family
from tests.support.models.templates import agent_template
from tests.support.runs import train_here
from tests.support.tiny import read_lines

CALL = {"name": "zoom", "arguments": {"weight": 2, "size": 3}}
THOUGHT = "<think>\nhm\n</think>\n\ngoat"
OPENS_THINKING = agent_template("keeps") + "{{ '<think>\\n' if add_generation_prompt }}"
NO_LATE_SYSTEM = agent_template("keeps").replace(
    "{% else %}{{ '<|im", "{% elif loop.first or turn.role == 'user' %}{{ '<|im"
)


def turn(role, content="red", **more):
    return {"role": role, "content": content, **more}


def chat(answer="goat", asked="red", row=(), **marks):
    return {"messages": [turn("user", asked), turn("assistant", answer, **marks)], **dict(row)}


def two(first="goat", **marks):
    return {"messages": [*chat(first, **marks)["messages"], *chat()["messages"]]}


CALLING = {
    "messages": [
        *chat("", tool_calls=[{"function": CALL}])["messages"],
        turn("tool", {"size": 1}),
        turn("assistant"),
    ]
}
LATE_SYSTEM = {"messages": [*chat()["messages"], turn("system"), *chat()["messages"]]}


@pytest.fixture
def change(released, tmp_path):
    def find(row, family="qwen3_vl", name="rows.jsonl", **model):
        save(tmp_path, {"a.png": picture(), name: (as_jsonl if name.endswith("l") else as_parquet)([row])})
        save_video(tmp_path / "a.mp4", 8, size=(48, 32))
        model = {"pretrained": str(released / family), **model}
        recipe = load_recipe({"model": model, "data": {"path": str(tmp_path / name)}, "output": "."})
        dataset = open_dataset(recipe.data.sources, recipe.data)
        return row_change(SampleReader.of(dataset, open_model(recipe.model).preprocessor(), recipe.data), 0)

    return find


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (two(weight=1, trainable=True, loss=None), {}),
        (chat(row={"images": ["gone.png"], "size": 7, "hearing_loss": 1}), {}),
        (chat('[{"label": false, "weight": 0}]', asked="<|im_end|>"), {}),
        (chat(None, weight=0), {}),
        (chat(id=7, row={"id": "a", "meta": {"source": "web"}}), {}),
        (chat(row={"videos": ["a.mp4"]}), {}),
        ({"image": "a.png", "caption": "An <image> tag."}, {}),
        ({"text": "red goat"}, {}),
        (chat(row={"videos": ["a.mp4"], "fps": 8, "chat_template_kwargs": {"enable_thinking": False}}), {}),
        (CALLING, {"family": "llava"}),
        (two(THOUGHT), {"chat_template": agent_template("keeps")}),
        (chat(THOUGHT), {"chat_template": agent_template("strips")}),
        (LATE_SYSTEM, {"chat_template": agent_template("keeps")}),
    ],
)
def test_rows_that_train_as_they_did(change, row, settings):
    assert change(row, **settings) is None


@pytest.mark.parametrize(
    ("row", "settings", "reason"),
    [
        (two(trainable=False), {}, "'trainable' is now read"),
        (two(weight=0), {}, "was rejected for its 'weight'"),
        (two(loss="true"), {}, "was rejected for its 'loss'"),
        (two(mask=1), {}, "'mask'"),
        (chat(tool_call=CALL), {}, "'tool_call'"),
        (chat("", tool_calls=[{"function": CALL, "weight": 0.5}]), {"family": "llava"}, "'weight'"),
        ({"messages": " " + json.dumps(chat()["messages"])}, {}, "begins with a space"),
        (chat(row={"label": "False"}), {}, "'label'"),
        (chat(row={"weights": [0]}), {}, "'weights'"),
        (chat(row={"chat_template_kwargs": {"tools": []}}), {}, "'chat_template_kwargs'"),
        (chat(row={"enable_thinking": False}), {"chat_template": agent_template("strips")}, "prompt"),
        ({"text": "red goat", "weight": 2}, {}, "'weight'"),
        (chat(reasoning_content="hm"), {}, "'reasoning_content'"),
        ({"question": "red", "answer": "goat", "thinking": "hm"}, {}, "'thinking'"),
        (chat([{"type": "text", "value": "goat"}]), {}, "'value'"),
        (chat("An <image> tag."), {}, "now text"),
        (chat(asked=[{"type": "image", "image": "a.png", "max_pixels": 99}]), {}, "'max_pixels'"),
        (chat("<bbox>", row={"images": ["a.png"], "objects": {"bbox": [[1, 2, 3, 4]]}}), {}, "boxes"),
        (chat(row={"videos": ["a.mp4"], "fps": 1}), {}, "'fps'"),
        (chat(row={"videos": [["a.png"] * 3]}), {}, "every frame"),
        (chat(row={"videos": ["a.mp4"]}), {"family": "internvl"}, "video processor"),
        (chat(row={"images": ["a.png"]}), {"processor": {"size": {"longest_edge": 9999}}}, "processor.size"),
        (CALLING, {"chat_template": agent_template("keeps")}, "written by the chat template"),
        (chat(row={"tools": [{"name": "zoom"}]}), {"family": "llava", "name": "rows.parquet"}, "table"),
        (two(THOUGHT), {"chat_template": agent_template("strips")}, "samples of their own"),
        (chat(THOUGHT), {"chat_template": OPENS_THINKING}, "generation prompt"),
        (LATE_SYSTEM, {"chat_template": NO_LATE_SYSTEM}, "drops a system turn"),
    ],
)
def test_rows_that_train_differently(change, row, settings, reason):
    assert reason in change(row, **settings)


def test_a_key_that_gains_a_meaning_needs_no_rule(change, monkeypatch):
    read = chat_layout.read_turns
    monkeypatch.setattr(
        chat_layout, "read_turns", lambda turns, row, *rest: read(turns * row.get("repeat", 1), row, *rest)
    )
    assert "its 'repeat' is now read" in change(chat(row={"id": 1, "repeat": 2}))


def test_a_column_that_no_sampled_row_has_was_not_read(released, tmp_path):
    rows = [chat(row={"image_path": "a.png"} if at == 4999 else {}) for at in range(5001)]
    save(tmp_path, {"a.png": picture(), "rows.jsonl": as_jsonl(rows)})
    reader = reader_of(opened(released / "llava")[1], tmp_path, tmp_path / "rows.jsonl")
    assert row_change(reader, 4998) is None and "its own keys" in row_change(reader, 4999)


def test_containers_that_give_other_values(released, tmp_path):
    def change_in(name):
        return row_change(reader_of(opened(released / "llava")[1], tmp_path, tmp_path / name), 0)

    table = pyarrow.table({"question": pyarrow.array(['"red"'], pyarrow.json_()), "answer": ["goat"]})
    parquet.write_table(table, tmp_path / "rows.parquet")
    assert "JSON type" in change_in("rows.parquet")
    call = {"function": {"name": "zoom", "arguments": {"image": "png"}}}
    save(tmp_path, {"0.png": picture(), "0.json": json.dumps(chat("", tool_calls=[call])).encode()})
    with tarfile.open(tmp_path / "rows.tar", "w") as archive:
        for name in ("0.json", "0.png"):
            archive.add(tmp_path / name, name)
    assert "name in its tools" in change_in("rows.tar")


def test_steps_that_would_now_have_other_tokens_are_refused(tmp_path):
    home = shutil.copytree(FIXTURE.parent, tmp_path / "moved") / "release-0.1.0"
    template = home.parent / "format-1" / "model" / "chat_template.jinja"
    template.write_text("kite " + template.read_text())
    with pytest.raises(PlaitError, match=r"0\.1\.0 began .* step 1 had \d+ backbone_tokens, and would now"):
        train_here(load_recipe(home / "lora.yaml"))


def test_a_typed_result_that_is_now_text_trains_differently(change, tmp_path):
    *before, tokenizer, medium, _, own, video = FAMILIES["qwen3_vl"]()
    tokenizer.add_tokens(["<tool_response>"])
    save_family(tmp_path / "base", lambda: (*before, tokenizer, medium, agent_template("keeps"), own, video))
    assert "is now text" in change(chat(asked="<tool_response>"), pretrained=str(tmp_path / "base"))
    assert change(chat("<tool_response>"), pretrained=str(tmp_path / "base")) is None


@pytest.mark.parametrize("steps", [range(3, 3), range(3, 9), range(60, 110), range(5, 500)])
def test_the_ranks_check_every_row_that_is_still_to_be_read(steps):
    batches = Batches(700, 7, seed=0, shuffle=True)
    checked = [
        row for rank in range(3) for rows in earlier_runs._share(batches, steps, rank, 3) for row in rows
    ]
    assert set(checked) == {row for step in steps for row in batches.indices(step)}


def test_a_changed_row_is_refused_with_a_way_on_from_the_weights(tmp_path):
    home = shutil.copytree(FIXTURE, tmp_path / "moved")
    rows = read_lines(home / "rows.jsonl")
    rows[6]["weight"] = 2
    save(home, {"rows.jsonl": as_jsonl(rows)})
    with pytest.raises(
        PlaitError, match=r"row 6 now trains differently: its 'weight'.*`plait export"
    ) as refusal:
        train_here(load_recipe(home / "recipe.yaml"))
    checkpoint = str(refusal.value).partition("`plait export ")[2].split()[0]
    exported = plait.export(checkpoint, [f"model.pretrained={home / 'model'}"], to=tmp_path / "weights")
    keys = [f"model.pretrained={exported}", f"output={tmp_path / 'new'}", "train.steps=2"]
    train_here(load_recipe(home / "recipe.yaml", keys))
    (manifest,) = (tmp_path / "new").glob("checkpoints/*/checkpoint.json")
    assert json.loads(manifest.read_text())["run"]["same_rows_until"] is None


def test_the_rows_are_checked_once(tmp_path):
    home = shutil.copytree(FIXTURE, tmp_path / "moved")
    train_here(load_recipe(home / "recipe.yaml"), last=5)
    manifest = home / "run" / "checkpoints" / "step-00000005" / "checkpoint.json"
    assert json.loads(manifest.read_text())["run"]["same_rows_until"] == 7


def test_parts_in_a_cell_were_text(released, tmp_path):
    rows = [{"prompt": each, "response": "goat"} for each in ("red", [{"type": "text", "text": "red"}])]
    reader = reader_of(opened(released / "qwen3_vl")[1], tmp_path, save(tmp_path, CONTAINERS["csv"](rows)))
    assert row_change(reader, 0) is None and "no longer text" in row_change(reader, 1)


@pytest.mark.parametrize(
    ("saved", "given", "kept"),
    [
        ({}, {"size": {"longest_edge": 500}, "crop_size": 32}, {"size": {"longest_edge": 500}}),
        ({"min_pixels": 256, "max_pixels": 9000}, {"size": {"shortest_edge": 300, "longest_edge": 500}}, {}),
        ({}, {"size": {"longest_edge": 500}, "max_pixels": 900}, {"max_pixels": 900}),
    ],
)
def test_the_processors_settings_that_took_effect(released, tmp_path, saved, given, kept):
    base = edited(released / "qwen2_5_vl", tmp_path / "base", "preprocessor_config.json", **saved)
    assert as_trained(ModelSettings(str(base), processor=given)).processor == kept


def test_a_run_with_a_setting_that_was_ignored_exports_and_goes_on_without_it(tmp_path):
    home = shutil.copytree(FIXTURE, tmp_path / "moved")
    (file,) = home.glob("run/checkpoints/*/checkpoint.json")
    manifest = json.loads(file.read_text())
    manifest["run"]["recipe"]["model"]["processor"]["crop_size"] = {"height": 8, "width": 8}
    manifest["run"]["recipe"]["data"]["video"] = {"fps": 2.0, "max_frames": 64, "max_pixels": None}
    file.write_text(json.dumps(manifest))
    exported = plait.export(home / "run", [f"model.pretrained={home / 'model'}"])
    assert not any("crop_size" in each.read_text() for each in exported.glob("*processor_config.json"))
    with pytest.raises(PlaitError, match="resample was null"):
        train_here(load_recipe(home / "recipe.yaml", ["model.processor.resample=0"]))
    train_here(load_resuming(home / "recipe.yaml", [])[0], last=5)
    assert read_manifest(home / "run/checkpoints/step-00000005").run.recipe["data"]["video"]["fps"] == 2


@pytest.mark.parametrize(("same_rows_until", "fps"), [(0, 1), (None, 3)])
def test_only_a_later_runs_export_holds_its_frame_rate(tmp_path, same_rows_until, fps):
    home = shutil.copytree(FIXTURE, tmp_path / "moved")
    sampling = {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 32}}
    processor = json.loads((home / "model" / "processor_config.json").read_text())
    video = {"video_processor_type": "SmolVLMVideoProcessor", "video_sampling": sampling}
    (home / "model" / "processor_config.json").write_text(json.dumps(processor | {"video_processor": video}))
    base = edited(home / "model", tmp_path / "base", "config.json", model_type="smolvlm")
    (file,) = home.glob("run/checkpoints/*/checkpoint.json")
    manifest = json.loads(file.read_text())
    manifest["run"]["same_rows_until"] = same_rows_until
    manifest["run"]["recipe"]["data"]["video"] = {"fps": 3}
    file.write_text(json.dumps(manifest))
    exported = plait.export(home / "run", [f"model.pretrained={base}"])
    assert plait.load(exported).prepare.preprocessor.sampling == (fps, 64)
