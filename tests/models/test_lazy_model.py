"""Opening checkpoints without reading them, and saving them a shard at a time."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from plait.core.errors import PlaitError
from plait.models.registry import open_model
from plait.models.weights import saving, tensor_files
from plait.models.weights.lazy_model import LazyModel
from plait.recipe import ModelSettings
from tests.support.models.encoders import opened

EMBEDDING, HEAD = "model.text_model.embed_tokens.weight", "lm_head.weight"


def lazy_model(folder):
    return open_model(ModelSettings(str(folder))).lazy_model()


def assert_loads_as_transformers_does(folder):
    stock = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    ours = lazy_model(folder).filled()
    torch.testing.assert_close(dict(ours.named_parameters()), dict(stock.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)
    assert ours.generation_config.to_diff_dict() == stock.generation_config.to_diff_dict()


@pytest.fixture
def copy(tiny, tmp_path):
    def rewritten(model="untied", change=dict):
        folder = shutil.copytree(tiny / model, tmp_path / "model")
        save_file(change(load_file(tiny / model / "model.safetensors")), folder / "model.safetensors")
        return folder

    return rewritten


@pytest.fixture
def sharded(copy):
    folder = copy()
    model = lazy_model(folder).filled()
    model.generation_config.max_new_tokens = 7
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size=20_000)
    return folder


def test_opening_reads_no_tensor(sharded, monkeypatch):
    monkeypatch.setattr(tensor_files.FileTensor, "__getitem__", None)
    opened = lazy_model(sharded)
    assert all(isinstance(each, tensor_files.FileTensor) for each in opened.stored.values())
    embedding = opened.module.get_parameter(EMBEDDING)
    assert embedding.untyped_storage().nbytes() < embedding.nbytes / 20


def test_shards_load_as_in_transformers(sharded):
    assert_loads_as_transformers_does(sharded)


def test_each_tensor_keeps_the_precision_that_it_was_stored_in(copy):
    def mixed(tensors):
        return {name: each.bfloat16() if "proj" in name else each for name, each in tensors.items()}

    assert_loads_as_transformers_does(copy(change=mixed))


def test_a_pickled_checkpoint_loads_whole(copy):
    folder = copy("tied")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_loads_as_transformers_does(folder)


def test_a_tied_matrix_that_is_stored_twice_is_one(copy):
    assert_loads_as_transformers_does(
        copy("tied", lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()})
    )


def test_tied_matrices_that_differ_are_refused(copy):
    def changed(tensors):
        head = tensors[EMBEDDING].clone()
        head[-1, -1] += 1
        return tensors | {HEAD: head}

    with pytest.raises(PlaitError, match="they differ; set tie_word_embeddings to false"):
        lazy_model(copy("tied", changed))


def test_a_tensor_of_the_wrong_shape_is_refused(copy):
    with pytest.raises(PlaitError, match="cannot load the weights"):
        lazy_model(copy(change=lambda tensors: tensors | {HEAD: tensors[HEAD][1:].clone()}))


@pytest.mark.parametrize(
    "index", ["", "[]", "{}", '{"weight_map": {"a": 1}}', '{"weight_map": {"a": "absent"}}']
)
def test_a_broken_index_is_refused(sharded, index):
    (sharded / "model.safetensors.index.json").write_text(index)
    with pytest.raises(PlaitError, match=r"model\.pretrained: cannot load the weights"):
        lazy_model(sharded)


def test_a_shard_that_is_cut_short_is_refused_by_name(sharded):
    shard = min(sharded.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(PlaitError, match=shard.name):
        lazy_model(sharded)


def test_a_tensor_that_loading_rearranges_is_not_taken_for_the_stored_one(tmp_path):
    matrix = torch.randn(4, 4)
    save_file({"weight": matrix}, tmp_path / "file")

    def load(state):
        return torch.nn.ParameterList([state["weight"].T])

    traced = LazyModel.trace(tensor_files.list_tensors(str(tmp_path / "file")), torch.float32, load)
    assert torch.equal(traced.filled()[0], matrix.T)


@pytest.mark.parametrize("kind", ["dinov2_registers", "tied"])
def test_shards_hold_what_transformers_would_save_in_one_file(kind, tiny, omni, tmp_path, monkeypatch):
    """DINOv2's gated MLP is two layers in the module, and one tensor on disk."""

    def fresh():
        if kind == "tied":
            return lazy_model(tiny / kind)
        encoder, origin = opened(kind, omni / kind)
        return encoder.lazy_model(origin)

    fresh().filled().save_pretrained(tmp_path / "whole")
    monkeypatch.setattr(saving, "_SHARD_BYTES", 1)
    saving.ShardWriter(fresh(), tmp_path).write()
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    saved = {name: load_file(tmp_path / file)[name] for name, file in files.items()}
    torch.testing.assert_close(saved, load_file(tmp_path / "whole" / "model.safetensors"), rtol=0, atol=0)
    assert (tmp_path / "config.json").read_text() == (tmp_path / "whole" / "config.json").read_text()
