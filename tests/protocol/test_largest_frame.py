"""A frame of the largest size, over the agents' own link."""

import pytest

from dumpd.agent.runtime.link import ControllerLink
from dumpd.core.environment import Environment
from dumpd.protocol.messages import MAX_MESSAGE_BYTES, Chunk, Receipt, Ticket, decode
from tests.support.processes import Controller, wait_until


@pytest.mark.parametrize("token", ["", "a-token-of-some-length"], ids=["plain", "encrypted"])
def test_the_largest_frame_reaches_the_controller(tmp_path, token):
    ticket = Ticket(job="job", name="gone", token="0" * 32, replica="a", rank=0)
    header = Chunk(ticket=ticket, file="journal.jsonl", size=MAX_MESSAGE_BYTES, checksum="", offset=0)
    with Controller(tmp_path, DUMPD_TOKEN=token) as controller:
        link = ControllerLink(Environment(controller=controller.address, token=token or None), is_control=False)
        try:
            wait_until(lambda: link.send(header.encode(), bytes(MAX_MESSAGE_BYTES)))
            (answer,) = wait_until(lambda: link.receive(1), timeout=60)
        finally:
            link.close()
    assert decode(Receipt, answer).refusal
