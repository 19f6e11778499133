"""The environment variables by which `dumpd run`, or a pod's definition, asks for dumpd in a process."""

import os

ATTACH_VARIABLE = "DUMPD_ATTACH"
GRAPHS_VARIABLE = "DUMPD_GRAPHS"
PATCHES_VARIABLE = "DUMPD_PATCHES"


def is_asked_for() -> bool:
    return os.environ.get(ATTACH_VARIABLE, "").strip().lower() not in ("", "0", "false", "no", "off")
