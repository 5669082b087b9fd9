"""Where a relative media path leads if the recipe gives no `data.media_root`."""

import os.path
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_NAMES = (
    *("images", "image", "imgs", "img", "videos", "video"),
    *("audio", "audios", "clips", "wavs", "wav", "media"),
)


@dataclass(frozen=True)
class UsualFolders:
    """The folders that media usually lie in. Each file is looked for by itself, so rows are independent."""

    file: Path
    home: Path
    expected: Path
    """The folder in which a file that is nowhere is reported missing."""

    def folder_of(self, name: str | Path) -> Path:
        """Returns `home`, or else the only usual folder that holds the file."""
        if not any(self._folders):
            return self.expected
        if os.path.lexists(self.home / name):
            return self.home
        for folders in self._folders:
            if holding := [folder for folder in folders if os.path.lexists(folder / name)]:
                return self.home if holding[1:] else holding[0]
        return self.expected

    @cached_property
    def _folders(self) -> list[list[Path]]:
        """The folders named after the data file, and then those named after media."""
        home = self.home
        # COCO has annotations/captions_train2017.json, and train2017/ or images/train2017/ one folder up.
        own = (stem := self.file.name.partition(".")[0], stem.rpartition("_")[2])
        named = [top / part / name for top in (home, home.parent) for part in ("", "images") for name in own]
        usual = [home / spelled for name in _NAMES for spelled in (name, name.title())]
        if home.name == "annotations":
            usual.append(home.parent / "images")
        # Links, and file systems that ignore case, give one folder several names.
        return [
            list({folder.stat().st_ino: folder for folder in filter(os.path.isdir, folders[::-1])}.values())
            for folders in (named, usual)
        ]
