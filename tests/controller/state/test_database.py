"""What the database keeps, and what it says when it has lost something."""

import contextlib
import sqlite3

from dumpd.controller.ranks.capture_run import CaptureRun
from dumpd.controller.state.database import Database

RUN_OF_VERSION_1 = (
    '{"token":"t","created":1.0,"job":"canary","name":"c1","folder":"/dumps/canary/c1","settings":{"enable":true},'
    '"patience":7.0,"members":{"ab":{"replica":"a","rank":0,"capturing":true,"writing":true}},"starts":{"a":3},'
    '"withdrawn":[],"called_off":[],"first_finished_at":null,"problems":[],"warnings":[]}'
)


def test_a_running_capture_that_an_earlier_release_saved_is_resumed_and_saved_again(tmp_path):
    Database(tmp_path, 60).close()
    with contextlib.closing(sqlite3.connect(tmp_path / ".dumpd" / "state.db", isolation_level=None)) as file:
        file.execute("INSERT INTO runs VALUES ('canary/c1', ?)", (RUN_OF_VERSION_1,))

    with contextlib.closing(Database(tmp_path, 60)) as database:
        (run,) = database.load("runs", CaptureRun)
        database.save("runs", run.id, run)
    assert (run.order_for("ab").start, run.order_for("ab").seal_within) == (3, 14)
    with contextlib.closing(Database(tmp_path, 60)) as database:
        assert database.load("runs", CaptureRun) == [run]


def test_a_damaged_database_is_set_aside_and_the_loss_shows_in_the_state(own_controller):
    own_controller.kill()
    folder = own_controller.folder / ".dumpd"
    (folder / "state.db-wal").unlink(missing_ok=True)
    (folder / "state.db").write_bytes(damage := b"not a database" * 1000)
    own_controller.start()

    (warning,) = own_controller.client.state().warnings
    assert "state.damaged. Settings and comparisons' results were lost" in warning
    assert (folder / "state.damaged").read_bytes() == damage
