"""The journal's parser, as the reader, the spool and the controller's totals use it."""

import pytest

from dumpd.store.format.journal import DamagedLine, StepOutOfRangeError, read_journal, read_lines
from dumpd.store.format.records import End, Segment

STEP = b'{"type":"segment","step":0,"finishes_step":true}\n'
END = b'{"type":"end","steps":1,"reason":"closed"}\n'


def test_a_growing_journal_gives_each_line_once_wherever_it_is_cut(tmp_path):
    path, lines, offset, whole = tmp_path / "journal.jsonl", [], 0, STEP + END
    assert not list(read_lines(path))
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        for line, line_end in read_lines(path, offset):
            lines.append(line)
            offset = line_end
    assert (lines, offset) == ([Segment(0, finishes_step=True), End(1, "closed")], len(whole))


@pytest.mark.parametrize("text", [b"\xff\n", b"\n", b'{"type":"segment","step":"one"}\n'])
def test_a_damaged_line_can_be_passed_over_but_ends_what_a_reader_trusts(tmp_path, text):
    (path := tmp_path / "journal.jsonl").write_bytes(STEP + text + END)
    assert [type(line) for line, _ in read_lines(path)] == [Segment, DamagedLine, End]
    journal = read_journal(path)
    assert (journal.finished_steps, journal.end) == ({0}, None)
    assert f"{path} cannot be read" in str(journal.damage)


@pytest.mark.parametrize(
    ("text", "is_refused"),
    [
        (b'{"type":"segment","step":-1}\n', True),
        (b'{"type":"segment","step":1000000}\n', True),
        (b'{"type":"end","steps":1000000,"reason":"closed"}\n', True),
        (b'{"type":"skip","first":1000000,"count":1}\n', True),
        (b'{"type":"skip","first":1,"count":0}\n', True),
        (b'{"type":"skip","first":1,"count":999999}\n{"type":"segment","step":1000000}\n', False),
    ],
)
def test_a_step_far_beyond_the_others_is_damage_unless_those_between_were_skipped(tmp_path, text, is_refused):
    (path := tmp_path / "journal.jsonl").write_bytes(STEP + text)
    assert type(read_journal(path).damage) is (StepOutOfRangeError if is_refused else type(None))
