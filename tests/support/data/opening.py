"""Opening data as a recipe would."""

from plait.data.dataset import open_dataset
from plait.recipe import DataSettings, ImageSettings, SourceSettings


def open_path(path, media_root=None, *, max_pixels=None, **settings):
    data = DataSettings(
        SourceSettings(path, media_root=media_root, **settings), image=ImageSettings(max_pixels)
    )
    return open_dataset(data.sources, data)


def conversations(dataset):
    return [dataset.conversation(index) for index in range(len(dataset))]
