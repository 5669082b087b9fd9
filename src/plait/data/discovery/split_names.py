"""What the names of files, folders and splits say about the split that they hold."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache

TRAIN = "train"

_SPELLINGS = {
    TRAIN: "train|training|trn|训练集?",
    "validation": "validation|validate|valid|vali?|dev|heldout|holdout|验证集?",
    "test": "tests?|testing|tst|evals?|evaluation|benchmarks?|测试集?",
    "prediction": "pred|predict|predictions?|unlabell?ed",
}
_WORDS = {
    split: re.compile(rf"(mini)?({words})(set|data|split|mini|dev|[abc])?")
    for split, words in _SPELLINGS.items()
}
# Beside other words, these may be plain English: blood_test, web_dev, bullet_train.
_ALSO_ENGLISH = re.compile(r"train|training|valid\w*|dev|tests?|testing|eval\w*|benchmarks?|predict\w*")
# These say nothing of what a file is about.
_FILLER = re.compile(
    r".|data|dataset|set|split|part|shard|chunk|of|all|full|final|clean|cleaned|small|mini|new|old|"
    r"seen|unseen|public|private|images?|imgs?|en|zh|cn"
)
_JOINED = re.compile(r"(?<![a-z])([a-z]{2,}?)(train|test|valid|val|dev|eval)(?![a-z])", re.IGNORECASE)
_VALID = re.compile(r"(?<![a-z])(in|no[nt][ _-]?)?valid(?=[.\0]|\Z)", re.IGNORECASE)
_WITHOUT_NUMBERS = str.maketrans("123456789", "0" * 9)
_ENDINGS = re.compile(r"(\.(jsonl?|ndjson|[ct]sv|parquet|arrow|feather|tar|tgz|txt|text|md|gz))+\Z")


@dataclass(frozen=True)
class _Mention:
    """A split's word in the name of one file or folder."""

    split: str
    before: tuple[str, ...]
    after: tuple[str, ...]
    is_english: bool

    @property
    def rest(self) -> tuple[str, ...]:
        return self.before + self.after


@dataclass(frozen=True)
class Sorting:
    """The split of each of some names."""

    splits: Mapping[str, str]
    open: Collection[str]
    """The names that may or may not be for training."""


def split_in(name: str) -> str | None:
    """The split of the first such word anywhere in a name, as in train_sft or val2017/metadata.csv."""
    # Shards differ only in their numbers, and so share one answer.
    return _first_split(name.translate(_WITHOUT_NUMBERS))


def is_held_out(name: str) -> bool:
    return split_in(name) not in (None, TRAIN)


def sort_names(names: Collection[str], *, are_titles: bool = False) -> Sorting:
    """Sorts paths below one folder. A word counts as a split's if it stands alone, or the others bear it out.

    With `are_titles`, a path's last part may be a label or a title, in which such words are common.
    """
    spelled = dict(zip(names, _in_context(names, are_titles=are_titles), strict=True))
    sorting = _sorted(dict.fromkeys(spelled.values()), are_titles=are_titles)
    doubtful = set(sorting.open)
    return Sorting(
        {name: sorting.splits[each] for name, each in spelled.items()},
        dict.fromkeys(name for name, each in spelled.items() if each in doubtful),
    )


def _in_context(names: Collection[str], *, are_titles: bool) -> list[str]:
    """Respells the names: cocoval names a split beside cocotrain, and valid may name none beside invalid."""
    text, endings = "\0".join(names), defaultdict(set)
    for start, ending in _JOINED.findall(text.lower()):
        endings[start].add(ending)
    if starts := {start for start, own in endings.items() if TRAIN in own and len(own) > 1}:
        text = _JOINED.sub(lambda at: "_".join(at.groups()) if at[1].lower() in starts else at[0], text)
    if any(_VALID.findall(text)):
        text = _VALID.sub(lambda word: "label" if are_titles else word[0] if word[1] else "is_valid", text)
    return text.split("\0") if names else []


def _sorted(names: Collection[str], *, are_titles: bool) -> Sorting:
    if not any(map(split_in, names)):
        return Sorting(dict.fromkeys(names, TRAIN), ())
    parts = _without_common_folders(names)
    spelled: defaultdict[tuple[str, ...], set[str | None]] = defaultdict(set)
    for part in {part for each in parts.values() for part in each}:
        mention = _mention(part)
        spelled[mention.rest if mention else _telling(_words(part))].add(mention.split if mention else None)

    def is_sure(mention: _Mention) -> bool:
        return not (mention.is_english and mention.rest) or len(spelled[mention.rest]) > 1

    has_titles = are_titles and not all(map(split_in, names))
    sure, unsure = dict[str, str](), dict[str, _Mention]()
    for name, own in parts.items():
        mentions = [mention for part in own if (mention := _mention(part))]
        if certain := [each.split for each in mentions if is_sure(each)]:
            # train/val.jsonl is held out, but train/test/ holds a label.
            sure[name] = certain[0] if are_titles else next((s for s in certain if s != TRAIN), TRAIN)
        elif mentions and not (has_titles and mentions[0] == _mention(own[-1])):
            unsure[name] = mentions[0]
    likely = {name: each.split for name, each in unsure.items() if not (each.before and each.after)}
    every = {name: each.split for name, each in unsure.items()} | sure
    holds_out = any(split != TRAIN for split in every.values())
    if has_titles and not holds_out and all(_mention(parts[name][-1]) for name in every):
        return Sorting(dict.fromkeys(names, TRAIN), ())
    if TRAIN in (every if holds_out else likely | sure).values():
        # Where some files say that they are for training, one that does not may be anything.
        splits = sure | likely | ({} if _has_both(sure) else every)
        return Sorting(
            {name: splits.get(name, TRAIN) for name in names},
            dict.fromkeys(name for name in names if name not in splits),
        )
    openings = {rest[:1] for rest, splits in spelled.items() if None in splits}
    doubtful = [name for name, each in unsure.items() if name in likely or each.before[:1] in openings]
    splits = {name: every[name] if name in sure or name in doubtful else TRAIN for name in names}
    return Sorting(splits, doubtful if sure or TRAIN in splits.values() else ())


def _has_both(splits: Mapping[str, str]) -> bool:
    return TRAIN in splits.values() and len(set(splits.values())) > 1


def _without_common_folders(names: Collection[str]) -> dict[str, list[str]]:
    """In eval/train.jsonl beside eval/test.jsonl, the folder tells nothing apart."""
    parts = {name: name.split("/") for name in names}
    while len({each[0] for each in parts.values()}) == 1 and all(each[1:] for each in parts.values()):
        if not any(split_in(part) for each in parts.values() for part in each[1:]):
            break
        parts = {name: each[1:] for name, each in parts.items()}
    return parts


@lru_cache(4096)
def _first_split(name: str) -> str | None:
    return next(filter(None, map(_split_of, _words(name))), None)


@lru_cache(4096)
def _mention(part: str) -> _Mention | None:
    """The split that a name mentions. None also for trainval or train_test_split, which name no one split."""
    words = _words(part)
    found = {at: split for at, word in enumerate(words) if (split := _split_of(word))}
    if not found or (TRAIN in found.values() and len(set(found.values())) > 1):
        return None
    at = min(found)
    after = [word for word in words[at + 1 :] if not _split_of(word)]
    return _Mention(
        found[at], _telling(words[:at]), _telling(after), bool(_ALSO_ENGLISH.fullmatch(words[at]))
    )


def _words(name: str) -> list[str]:
    apart = _ENDINGS.sub("", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    # Hugging Face ends a shard's name with a hash.
    apart = re.sub(r"(-of-\d{5})-[0-9a-f]+", r"\1", apart)
    return re.findall(r"[^\W\d_]+", re.sub(r"(held|hold)[\W_]+out", r"\1out", apart))


def _telling(words: list[str]) -> tuple[str, ...]:
    return tuple(word for word in words if not _FILLER.fullmatch(word))


@lru_cache(4096)
def _split_of(word: str) -> str | None:
    return next((split for split, pattern in _WORDS.items() if pattern.fullmatch(word)), None)
