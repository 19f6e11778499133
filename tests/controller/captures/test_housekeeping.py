"""The controller's record of its captures is no longer than what its folder holds."""

import asyncio
import contextlib
import shutil

from pydantic import BaseModel

from dumpd.controller.captures.catalog import Catalog
from dumpd.controller.captures.housekeeping import Housekeeping, Limits
from dumpd.controller.ranks.run import Run
from dumpd.controller.state.database import Database
from dumpd.protocol.settings import Settings


class Row(BaseModel):
    job: str
    name: str


def test_captures_that_others_deleted_are_forgotten_and_those_out_of_reach_are_not(tmp_path):
    def make(job, name):
        place = {"job": job, "name": name, "folder": str(tmp_path / job / name)}
        catalog.create(run := Run(token=name, created=0, settings=Settings(), patience=60, members={}, **place))
        house.adopt(run)

    with contextlib.closing(Database(tmp_path, 60)) as database:
        house = Housekeeping(catalog := Catalog(tmp_path), database, Limits(min_free_bytes=0), 60)
        for job in ("thinned", "removed", "unlistable"):
            make(job, "c1")
            make(job, "c2")
        for folder in ("thinned/c1", "removed", "unlistable"):
            shutil.rmtree(tmp_path / folder)
        (tmp_path / "unlistable").symlink_to("unlistable")
        asyncio.run(house.do_round(is_capturing=False))
        house.disk.close()

    with contextlib.closing(Database(tmp_path, 60)) as database:
        known = [f"{row.job}/{row.name}" for row in database.load("captures", Row)]
    assert known == ["thinned/c2", "unlistable/c1", "unlistable/c2"]
