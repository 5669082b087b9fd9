"""Two stages from the command line, and asking the result."""

import json

import pytest
import torch
import transformers
import yaml
from PIL import Image

import plait as api
from plait.models.registry import open_model
from plait.recipe import AudioSettings, ImageGeneratorSettings, VisionSettings, load_recipe
from tests.support import omni as pieces
from tests.support import reference
from tests.support.command import assert_one_clear_message, plait
from tests.support.tiny import read_lines, recipe

FROZEN = ["vision", "audio", "backbone", "image_generator"]


@pytest.fixture(scope="module")
def stages(omni, tmp_path_factory):
    """The second stage learns one answer for a picture, one for a clip, and when to draw, by heart."""
    folder, first = tmp_path_factory.mktemp("stages"), read_lines(omni / "one_of_each.jsonl")[2]
    picture, clip = omni / first["images"][0], omni / first["audios"][0]
    exchanges = [
        ("<image>exit", "goat", {"image": str(picture)}),
        ("<audio>exit", "cello", {"audio": str(clip)}),
    ]
    exchanges += [("door", "red<image>", {"image": str(picture)})]
    rows = [
        {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}], **media}
        for question, answer, media in exchanges
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    settings = recipe(folder, folder / "first") | {"model": pieces.model(omni) | {"freeze": FROZEN}}
    settings["data"]["path"], settings["parallel"]["devices"] = "rows.json", 2
    settings["train"] |= {"optimizer": "adamw", "lr": 0.01, "steps": 3}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(settings))
    second = [f"model.pretrained={folder}/first/model", f"output={folder}/second", "model.freeze=[]"]
    for overrides in ([], [*second, "train.steps=40"]):
        result = plait("train", folder / "recipe.yaml", *overrides)
        assert (result.returncode, result.stderr) == (0, "")
    return folder, picture, clip, rows


@pytest.fixture(scope="module")
def model(stages):
    return api.load(stages[0] / "second" / "model")


def test_the_second_stage_starts_where_the_first_ended(stages):
    folder, _, _, rows = stages
    first = api.load(folder / "first")
    samples = [first.prepare(row) for row in rows]
    counts = [int((sample["labels"] != -100).sum()) for sample in samples]
    loss = sum(
        first(**sample).text_loss.item() * count for sample, count in zip(samples, counts, strict=True)
    )
    assert read_lines(folder / "second" / "metrics.jsonl")[0]["text_loss"] == pytest.approx(
        loss / sum(counts), 1e-5
    )


@pytest.mark.parametrize("stage", ["first", "second"])
def test_a_runs_recipe_holds_its_pieces_settings_and_replays(stages, omni, stage):
    run = stages[0] / stage
    replay = load_recipe(run / "recipe.yaml").model
    names = [str(omni / name) if stage == "first" else None for name in ("siglip", "whisper", "epsilon")]
    assert replay.pieces == {
        "vision": VisionSettings(names[0], merge=2, max_tiles=4),
        "audio": AudioSettings(names[1], merge=4, pad=True),
        "image_generator": ImageGeneratorSettings(
            names[2], loss_weight=0.7, queries=3, size=8, condition_dropout=0.25
        ),
    }
    assert open_model(replay).config.pieces == json.loads((run / "model/config.json").read_text())["pieces"]


def test_it_answers_about_pictures_and_clips(stages, model):
    _, picture, clip, _ = stages
    assert isinstance(model, transformers.PreTrainedModel)
    assert api.generate(model, "exit", images=[picture]) == "goat"
    assert api.generate(model, "<audio>exit", audios=clip) == "cello"
    assert api.generate(model, "door") == "red <image>"


def test_the_command_answers_and_draws(stages, tmp_path):
    result = plait("generate", stages[0] / "second", "--prompt", "exit", "--audio", stages[2])
    assert (result.returncode, result.stdout, result.stderr) == (0, "cello\n", "")
    result = plait("generate", stages[0] / "second", "--prompt", "door", "--draw", tmp_path / "new" / "a.png")
    assert (result.returncode, result.stdout) == (0, "red\n")
    assert Image.open(tmp_path / "new" / "a.png").size == (8, 8)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_drawing_replaces_a_drawing_and_never_a_photograph(model, tmp_path, name):
    for _ in range(2):
        api.generate(model, "door", draw=tmp_path / name, steps=1)
    Image.new("RGB", (4, 4)).save(tmp_path / name)
    photograph = (tmp_path / name).read_bytes()
    with pytest.raises(api.PlaitError, match="is not an image that plait drew"):
        api.generate(model, "door", draw=tmp_path / name, steps=1)
    assert (tmp_path / name).read_bytes() == photograph


def test_it_draws_by_the_seed_even_where_it_would_answer_in_words(stages, model, tmp_path):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        assert (
            api.generate(model, "exit", images=[stages[1]], draw=tmp_path / f"{name}.png", seed=seed)
            == "goat"
        )
    first, again, other = ((tmp_path / f"{name}.png").read_bytes() for name in "abc")
    assert first == again != other


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": ["absent.png"]}, "absent.png"),
        ({"audios": [__file__]}, "WAV"),
        ({"draw": "picture.txt"}, r"\.png"),
        ({"draw": f"{__file__}/a.png"}, "cannot write"),
        ({"draw": "unused.png", "steps": 0}, "steps is 0"),
        ({"draw": "unused.png", "seed": -1}, "seed is -1"),
        ({"max_new_tokens": 0}, "at least 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_are_named(model, arguments, message):
    with pytest.raises(api.PlaitError, match=message):
        api.generate(model, "door", **arguments)


def test_forward_refuses_items_that_do_not_fill_their_tokens(stages, model):
    inputs = model.prepare(stages[3][0])
    with pytest.raises(api.PlaitError, match="image_items has 0 items"):
        model(inputs["input_ids"])
    with pytest.raises(api.PlaitError, match="image_items has"):
        model(inputs["input_ids"], image_items=inputs["image_items"][:-1])


def test_a_whole_model_is_prepared_as_its_own_processor_would(tiny):
    model, row = api.load(tiny / "tied"), read_lines(tiny / "mixed.jsonl")[0]
    expected = reference.encode(transformers.AutoProcessor.from_pretrained(tiny / "tied"), row, tiny)
    torch.testing.assert_close(model(**model.prepare(row, tiny)).loss, model(**expected).loss)
    assert isinstance(api.generate(model, "goat", images=[tiny / row["images"][0]], max_new_tokens=2), str)


def test_a_modality_that_the_model_lacks_is_named(stages, tiny, tmp_path):
    assert_one_clear_message(
        plait("generate", tiny / "tied", "--prompt", "a", "--audio", stages[2]), "model.encoders.audio"
    )
    with pytest.raises(api.PlaitError, match="cannot draw"):
        api.generate(tiny / "tied", "a", draw=tmp_path / "a.png")
    with pytest.raises(api.PlaitError, match="cannot load the config"):
        api.load(tmp_path)
