"""A socket from an agent to the controller. One thread uses it, apart from `wake`."""

import contextlib
import socket
import time
import uuid

import zmq

from dumpd.core.environment import Environment
from dumpd.core.errors import DumpdError
from dumpd.protocol.curve import keys_from
from dumpd.protocol.messages import MAX_MESSAGE_BYTES, MAX_WIRE_BYTES

_GOODBYE_MILLISECONDS = 200
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class ControllerLink:
    """Sends and receives frames. The agent is the side that connects, so either side may start first."""

    def __init__(self, environment: Environment, *, is_control: bool) -> None:
        self.was_refused = False
        """Whether a handshake has failed since the controller was last heard. Only a control link tells."""
        self._environment = environment
        # The controller uses this id to tell a restarted rank from its predecessor.
        self._boot = uuid.uuid4().hex.encode() if is_control else None
        self._context = zmq.Context()
        self._socket: zmq.Socket[bytes] | None = None
        self._failures: zmq.Socket[bytes] | None = None
        self._heard_at = time.monotonic()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._heard_at

    def send(self, *frames: bytes) -> bool:
        # The controller's socket would answer a larger message by closing the connection, with no error.
        if max(map(len, frames)) > MAX_MESSAGE_BYTES:
            raise DumpdError(f"Its message is larger than {MAX_MESSAGE_BYTES:,} bytes. Shorten DUMPD_REPLICA.")
        try:
            self._connected().send_multipart(frames, zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def receive(self, timeout: float, *, until_writable: bool = False) -> list[bytes]:
        """Returns the frames that arrive within `timeout`.

        It returns early on `wake`, and with `until_writable` as soon as a send could succeed.
        """
        dealer, poller = self._connected(), zmq.Poller()
        poller.register(dealer, zmq.POLLIN | (zmq.POLLOUT if until_writable else 0))
        poller.register(self._wake_reader, zmq.POLLIN)
        if self._wake_reader.fileno() in dict(poller.poll(max(1, int(timeout * 1000)))):
            self._wake_reader.recv(4096)
        if self._failures is not None and _waiting_frames(self._failures):
            self.was_refused = True
        if frames := _waiting_frames(dealer):
            self._heard_at, self.was_refused = time.monotonic(), False
        return frames

    def disconnect(self, linger: int = 0) -> None:
        """Closes the socket, so that the next use connects again.

        On its own, libzmq gives up after a failed handshake, and is slow to notice a dead connection.
        """
        if self._socket is not None:
            if self._failures is not None:
                self._socket.disable_monitor()
                self._failures.close(linger=0)
            self._socket.close(linger=linger)
        self._socket = self._failures = None

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"!")

    def close(self) -> None:
        self.disconnect(_GOODBYE_MILLISECONDS)
        self._context.term()
        self._wake_reader.close()
        self._wake_writer.close()

    def _connected(self) -> "zmq.Socket[bytes]":
        if self._socket is not None:
            return self._socket
        address, token = self._environment.controller, self._environment.read_token()
        keys = keys_from(token) if token else None
        dealer = self._socket = self._context.socket(zmq.DEALER)
        self._heard_at = time.monotonic()
        try:
            if keys is not None:
                keys.secure_agent(dealer)
            if self._boot is not None:
                dealer.setsockopt(zmq.ROUTING_ID, self._boot)
                self._failures = dealer.get_monitor_socket(_HANDSHAKE_FAILED, f"inproc://{uuid.uuid4().hex}")
            # Queue nothing while disconnected: only the newest status matters.
            dealer.setsockopt(zmq.IMMEDIATE, 1)
            dealer.setsockopt(zmq.SNDHWM, 16)
            dealer.setsockopt(zmq.MAXMSGSIZE, MAX_WIRE_BYTES)
            dealer.setsockopt(zmq.RECONNECT_IVL_MAX, 500)
            dealer.setsockopt(zmq.IPV6, "[" in address)
            dealer.connect(address)
        except zmq.ZMQError as error:
            self.disconnect()
            raise DumpdError(f"Cannot connect to {address} ({error}). Check DUMPD_CONTROLLER.") from None
        return dealer


def _waiting_frames(source: "zmq.Socket[bytes]") -> list[bytes]:
    frames: list[bytes] = []
    with contextlib.suppress(zmq.Again):
        while len(frames) < 1000:
            frames.append(source.recv(zmq.NOBLOCK))
    return frames
