"""What a folder's name says about its part in a data set."""

import functools
import re
from typing import NamedTuple

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_OTHER_WORDS = {
    "train": ("trn",),
    "validation": ("validate", "validating", "dev"),
    "test": ("tests", "tst", "eval", "evaluation", "holdout", "heldout"),
}
_SPLITS = {
    word: split for words in (SPLIT_NAMES, _OTHER_WORDS) for split in words for word in words[split]
}
_FILLER = "set|data|dataset|split|dir|folder|files|images?|imgs?|photos|pics|pictures"
_ASIDE = re.compile(
    r"pred(ict(ions?)?)?|inference|unlabell?ed|samples?|examples|docs?|figures|plots|outputs?"
    r"|results|reports?"
)


class SplitName(NamedTuple):
    """`seg_train` is the split "train" with the rest ("seg",). `TrainingSet2` has no rest."""

    split: str
    rest: tuple[str, ...]


@functools.lru_cache(1024)
def split_name(name: str) -> SplitName | None:
    words = _words(name)
    splits = {_SPLITS[word] for word in words if word in _SPLITS}
    if len(splits) != 1:
        return None
    return SplitName(splits.pop(), tuple(word for word in words if word not in _SPLITS))


def is_wrapper(name: str) -> bool:
    """Such as `images`, which says nothing about what is inside."""
    return bool(re.fullmatch(_FILLER, name.lower()))


def is_aside(name: str) -> bool:
    """Such as `seg_pred` or `figures`, which people keep beside their splits."""
    return any(map(_ASIDE.fullmatch, _words(name)))


def _words(name: str) -> list[str]:
    """In lower case, without numbers and filler."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    joined = re.sub(r"(hold|held)[\W_]out", r"\1out", spaced)
    words = (re.sub(f"({_FILLER})$", "", word) for word in re.findall(r"[^\W\d_]+", joined))
    return [word for word in words if word]
