"""Source patches: edits from a YAML file that add dump calls inside a program's functions. No file is changed."""

from dumpd.engines.patches.applying import Patcher
from dumpd.engines.patches.patch_file import Patch, read_patches

__all__ = ["Patch", "Patcher", "read_patches"]
