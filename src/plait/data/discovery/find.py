"""Discovery's entry point: finds the files that hold the rows of what a recipe names."""

import os.path
from dataclasses import replace
from pathlib import Path
from urllib.parse import urljoin

from plait.core.sample.media_source import Url
from plait.data.discovery import dataset_info, hub
from plait.data.discovery.descriptions import CARDS, Config, card_config, saved_files
from plait.data.discovery.folders import among, files_in, in_folder, is_litter
from plait.data.discovery.found import FoundFile
from plait.data.discovery.patterns import expand_braces, matching_files, matching_folders
from plait.data.discovery.repository import in_repository
from plait.data.discovery.splits import EVERY, NoSplitsByName, Selection
from plait.data.media.opening import kind_by_name, unreadable
from plait.data.remote.downloads import fetch_data

_NOT_LISTED = "not among the files of this subset and split"


def find_files(location: Path | str, wanted: Selection) -> list[FoundFile]:
    if isinstance(location, str):
        if "://" in location and not location.startswith(hub.SCHEME):
            refuse_choices(location, wanted)
            return [_fetched(url, wanted) for url in expand_braces(location, wanted.key)]
        return _on_hub(hub.Repository.named(location), wanted)
    path = location.absolute()
    if path.name == dataset_info.NAME and path.is_file():
        path = path.parent
    if path.is_dir():
        return [dataset_info.described(found, wanted) for found in _in_folder(path, wanted)]
    files = [dataset_info.described(found, wanted) for found in _named(path, wanted)]
    refuse_choices(path, replace(wanted, subset=None) if any(found.columns for found in files) else wanted)
    return files


def refuse_choices(location: object, wanted: Selection) -> None:
    if wanted.subset:
        raise wanted.error(f"subset chooses within a folder or a hub data set, and {location} is neither.")
    if wanted.split not in (None, EVERY):
        raise NoSplitsByName(
            f"{wanted.key}: split chooses within a folder, a hub data set or a `split` column, "
            f"and {location} has none of those."
        )


def _on_hub(repository: hub.Repository, wanted: Selection) -> list[FoundFile]:
    """The whole repository is fetched only where the wanted files may need the rest."""
    root, inside = repository.fetch([*CARDS, dataset_info.NAME], wanted), repository.inside.rstrip("/")
    config = None if inside else card_config(root, wanted, repository.name)
    if inside:
        patterns = [f"{each}{below}" for each in expand_braces(inside, wanted.key) for below in ("", "/*")]
    elif config:
        listed = config.chosen(wanted, repository.name) if config.patterns else ["*"]
        patterns = [Path(config.folder, each).as_posix() for each in listed]
    else:
        patterns = [f"{wanted.subset}/*"] if wanted.subset and not dataset_info.entries_in(root) else []

    def find() -> list[FoundFile]:
        folder = root / inside
        if not config and (not folder.is_dir() or _describes_itself(folder, wanted)):
            return find_files(folder, wanted)
        chosen = config or card_config(folder, wanted, repository.name) or Config(wanted.subset or "")
        files = in_repository(folder, chosen, wanted, repository.name) or _in_folder(folder, wanted)
        return [dataset_info.described(found, wanted) for found in files]

    files = []
    if patterns:
        repository.fetch(patterns, wanted)
        files = find()
    if not (files and all(hub.is_self_contained(found.path) for found in files)):
        repository.fetch(None, wanted)
        files = find()
    if (root / inside).is_dir():
        below = f"{inside}/".lstrip("/")
        names = [name for name in repository.files(root) if name.startswith(below)]
        wanted.seen.see(
            root, [name for name in names if not any(map(is_litter, name.split("/")))], _NOT_LISTED
        )
    return files


def _describes_itself(folder: Path, wanted: Selection) -> bool:
    """Whether it is LLaMA-Factory's folder, or one that `save_to_disk` wrote. `datasets` misreads both."""
    inner = folder / (wanted.subset or "")
    return bool(dataset_info.listed_paths(folder, wanted) or saved_files(inner, wanted))


def _fetched(url: str, wanted: Selection) -> FoundFile:
    try:
        return FoundFile(fetch_data(url), Url(urljoin(url, ".")), url)
    except (OSError, ValueError) as error:
        raise wanted.error(f"{url} {unreadable(error)}.") from None


def _named(path: Path, wanted: Selection) -> list[FoundFile]:
    if path.is_file():
        return [FoundFile(path, path.parent)]
    if path.exists():
        raise wanted.error(f"{path} is not a regular file. Save the rows to a file first.")
    matches = list(map(str, matching_files(path, wanted.key)))
    files = list(map(Path, wanted.among_matches(str(path), matches)))
    for folder in matching_folders(path, wanted.key):
        wanted.seen.leave(
            folder.parent, [f"{folder.name}/"], "a pattern takes files, and ** those in folders"
        )
    if len(files) > 1 and any(kind_by_name(file.name) for file in files):
        root = Path(os.path.commonpath(files))
        names = [file.relative_to(root).as_posix() for file in files]
        wanted.seen.see(root, names, "the pattern matches media too, and those are the rows")
        return [FoundFile(root, root, listing=names)]
    return [FoundFile(file, file.parent) for file in files]


def _in_folder(folder: Path, wanted: Selection) -> list[FoundFile]:
    if listed := dataset_info.listed_paths(folder, wanted):
        unlisted = [name for name in files_in(folder) if name != dataset_info.NAME]
        wanted.seen.see(folder, unlisted, f"not among the chosen entries of {dataset_info.NAME}")
        if not wanted.subset:
            wanted.seen.leave(
                folder, dataset_info.absent(folder), f"listed in {dataset_info.NAME}, but absent"
            )
        # Without a subset, the files' names tell the test sets from the rest.
        if not wanted.subset or wanted.split:
            names = {os.path.relpath(path, folder): path for path in listed}
            listed = [names[name] for name in wanted.among(folder, list(names))]
        whole = wanted.whole()
        return [found for path in listed for found in (in_folder if path.is_dir() else _named)(path, whole)]
    if config := card_config(folder, wanted, folder):
        wanted.seen.see(folder, files_in(folder), _NOT_LISTED)
        folder, is_split = folder / config.folder, config.patterns and "" not in config.patterns
        # Where the card names no split, the files' names may.
        listed_files = replace(config, patterns=config.patterns or {"": ["**"]}).files(
            folder, wanted if is_split else wanted.whole(), folder
        )
        return among(folder, listed_files, wanted.whole() if is_split else wanted)
    if wanted.subset and not (folder := folder / wanted.subset).is_dir():
        raise wanted.error(f"the subset {wanted.subset} is neither in a README.md nor the folder {folder}.")
    if shards := saved_files(folder, wanted):
        wanted.seen.see(
            folder, files_in(folder), "not among the shards that save_to_disk lists for this split"
        )
        return [FoundFile(shard, folder) for shard in shards]
    return in_folder(folder, wanted)
