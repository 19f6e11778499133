"""A socket from an agent to the controller. One thread uses it, apart from `wake`."""

import contextlib
import socket
import time
import uuid

import zmq

from dumpd.core.environment import Environment
from dumpd.core.errors import DumpdError
from dumpd.protocol.curve import keys_from
from dumpd.protocol.messages import MAX_MESSAGE_BYTES

_GOODBYE_MILLISECONDS = 200
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class Link:
    """Connects out, so that either side may start first."""

    def __init__(self, environment: Environment, *, is_control: bool) -> None:
        self.was_refused = False
        """Whether a handshake has failed since the controller was last heard. Only a control link tells."""
        self._environment = environment
        # The boot id: it tells a restarted rank from its predecessor.
        self._boot = uuid.uuid4().hex.encode() if is_control else None
        self._context = zmq.Context()
        self._socket: zmq.Socket[bytes] | None = None
        self._failures: zmq.Socket[bytes] | None = None
        self._heard_at = time.monotonic()
        self._alarm, self._alarm_trigger = socket.socketpair()
        self._alarm_trigger.setblocking(False)

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._heard_at

    def send(self, *frames: bytes) -> bool:
        # The controller's socket would close the connection without a word.
        if max(map(len, frames)) > MAX_MESSAGE_BYTES:
            raise DumpdError(f"Its message is larger than {MAX_MESSAGE_BYTES:,} bytes. Shorten DUMPD_REPLICA.")
        try:
            self._dialled().send_multipart(frames, zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def receive(self, timeout: float, *, until_writable: bool = False) -> list[bytes]:
        """The frames that arrive within `timeout`. Returns early on `wake`, or when asked once a send could work."""
        dealer, poller = self._dialled(), zmq.Poller()
        poller.register(dealer, zmq.POLLIN | (zmq.POLLOUT if until_writable else 0))
        poller.register(self._alarm, zmq.POLLIN)
        if self._alarm.fileno() in dict(poller.poll(max(1, int(timeout * 1000)))):
            self._alarm.recv(4096)
        if self._failures is not None and _waiting_frames(self._failures):
            self.was_refused = True
        if frames := _waiting_frames(dealer):
            self._heard_at, self.was_refused = time.monotonic(), False
        return frames

    def hang_up(self, linger: int = 0) -> None:
        """The next use dials again. libzmq itself gives up after a failed handshake, and waits long on a cut cable."""
        if self._socket is not None:
            if self._failures is not None:
                self._socket.disable_monitor()
                self._failures.close(linger=0)
            self._socket.close(linger=linger)
        self._socket = self._failures = None

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._alarm_trigger.send(b"!")

    def close(self) -> None:
        self.hang_up(_GOODBYE_MILLISECONDS)
        self._context.term()
        self._alarm.close()
        self._alarm_trigger.close()

    def _dialled(self) -> "zmq.Socket[bytes]":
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
            dealer.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
            dealer.setsockopt(zmq.RECONNECT_IVL_MAX, 500)
            dealer.setsockopt(zmq.IPV6, "[" in address)
            dealer.connect(address)
        except zmq.ZMQError as error:
            self.hang_up()
            raise DumpdError(f"Cannot connect to {address} ({error}). Check DUMPD_CONTROLLER.") from None
        return dealer


def _waiting_frames(source: "zmq.Socket[bytes]") -> list[bytes]:
    frames: list[bytes] = []
    with contextlib.suppress(zmq.Again):
        while len(frames) < 1000:
            frames.append(source.recv(zmq.NOBLOCK))
    return frames
