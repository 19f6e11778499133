"""The controller's record of its captures is no longer than what its folder holds."""

import asyncio
import contextlib
import shutil

from pydantic import BaseModel

from dumpd.controller.captures.catalog import Catalog
from dumpd.controller.captures.housekeeping import Housekeeping, StorageLimits
from dumpd.controller.state.database import Database
from dumpd.store.format.records import CaptureManifest


class Row(BaseModel):
    job: str
    name: str


def test_captures_that_others_deleted_are_forgotten_and_those_out_of_reach_are_not(tmp_path):
    def make(job, name):
        catalog.create(job, name, manifest := CaptureManifest(1, name, 0, {}, []))
        house.adopt(job, name, manifest)

    with contextlib.closing(Database(tmp_path, 60)) as database:
        house = Housekeeping(catalog := Catalog(tmp_path), database, StorageLimits(min_free_bytes=0), 60)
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
