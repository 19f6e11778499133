import json
import random
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dumpd.core.errors import TooLargeError
from dumpd.protocol.messages import (
    Answer,
    Chunk,
    Desired,
    ProtocolError,
    Receipt,
    Status,
    decode,
    decode_header,
    pack,
    unpack,
)
from dumpd.protocol.topics import PreviewMatches, RankActivity

# Frames of protocol 1, which every later release must keep reading.
STATUS = (
    b'{"protocol":1,"identity":{"job":"canary","replica":"a","rank":1,"size":2,"parallel":{"tp":[1,2]},"host":"n1",'
    b'"pid":7},"serial":3,"step":812,"quiet_seconds":0.0,"windows":[{"token":"t","name":"c1","phase":"armed","first":812}]}'
)
DESIRED = (
    b'{"protocol":1,"serial":4,"order":{"token":"t","name":"c1","folder":"dumps/canary/c1",'
    b'"settings":{"enable":true,"filter":"layer_id < 2"},"seal_within":20.0,"start":813},'
    b'"questions":[{"id":"q","topic":"look","arguments":{"limit":20}}]}'
)
CHUNK = (
    b'{"protocol":1,"ticket":{"job":"canary","name":"c1","token":"t","replica":"a","rank":1},'
    b'"file":"journal.jsonl","size":90,"checksum":"00ff","offset":45}'
)
RECEIPT = b'{"protocol":1,"have":45,"refusal":"No room.","is_final":false}'
ANSWER = b'{"protocol":1,"question":"q","heard_at":1798218024.5,"sent_at":1798218024.6}'
FRAMES = st.sampled_from([(Status, STATUS), (Desired, DESIRED), (Answer, ANSWER), (Chunk, CHUNK), (Receipt, RECEIPT)])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


def test_version_1_frames_are_read():
    status, desired = decode(Status, STATUS), decode(Desired, DESIRED)
    assert (status.identity.parallel, status.windows[0].first) == ({"tp": (1, 2)}, 812)
    assert (desired.order.start, desired.order.read_settings().filter) == (813, "layer_id < 2")
    assert decode(Status, status.encode()) == status
    assert decode(Desired, desired.encode()) == desired


def test_the_first_of_two_frames_says_what_the_second_is():
    assert (decode_header(ANSWER).question, decode_header(CHUNK).file) == ("q", "journal.jsonl")


def test_an_answer_may_exceed_a_message_only_before_it_is_packed():
    repetitive = PreviewMatches(modules=[], warnings=["all_reduce"] * 300_000)
    assert unpack(PreviewMatches, pack(repetitive)) == repetitive
    with pytest.raises(TooLargeError, match="Ask for less"):
        pack(PreviewMatches(modules=[], warnings=[random.Random(0).randbytes(1_100_000).hex()]))


@pytest.mark.parametrize("packed", [b"", b"plain", zlib.compress(b"[]"), zlib.compress(b'{"at": NaN}')])
def test_a_damaged_answer_is_refused(packed):
    with pytest.raises(ProtocolError):
        unpack(RankActivity, packed)


def test_a_field_from_a_later_release_is_ignored():
    assert decode(Status, STATUS[:-1] + b',"later":1}') == decode(Status, STATUS)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (b"", "not a dumpd message"),
        (b"\x80\x04K\x01.", "not a dumpd message"),
        (b"[" * 100_000, "not a dumpd message"),
        (b'{"protocol": 2}', "speaks protocol 2, and this process .* speaks 1. Install the same release"),
        (b'{"protocol": 1}', "malformed"),
        (STATUS.replace(b"canary", b"../x"), "malformed"),
        (STATUS.replace(b'"size":2', b'"size":4000000000'), "malformed"),
    ],
    ids=["empty", "pickle", "deep", "newer", "bare", "path", "vast"],
)
def test_bad_frames_are_refused(frame, cause):
    with pytest.raises(ProtocolError, match=cause):
        decode(Status, frame)


def read_or_refused(kind, frame):
    """Whatever is let in can be stored and sent on, and means the same when it is read again."""
    try:
        message = decode(kind, frame)
    except ProtocolError as refusal:
        return len(str(refusal).encode()) < 1000
    return decode(kind, message.encode()).encode() == message.encode()


@settings(max_examples=400)
@given(FRAMES, st.data())
def test_any_value_in_any_field_is_read_or_refused(sample, data):
    kind, frame = sample
    fields = holder = json.loads(frame)
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and data.draw(st.booleans())):
            break
        holder = holder[key]
    holder[key] = data.draw(ANY_JSON)
    assert read_or_refused(kind, json.dumps(fields).encode())


@settings(max_examples=400)
@given(FRAMES, st.integers(0, 200), st.integers(0, 8), st.binary(max_size=4))
def test_any_damage_to_a_frame_is_read_or_refused(sample, start, length, replacement):
    kind, frame = sample
    assert read_or_refused(kind, frame[:start] + replacement + frame[start + length :])
