"""The named options of a network, which its module and its config share."""

from typing import Literal

Head = Literal["fcm", "lean", "last"]
UnitStyle = Literal["fcm", "he", "preact"]
Shortcut = Literal["pad", "projection", "none"]
Downsample = Literal["first", "last"]
TapPlace = Literal["branch", "unit"]
