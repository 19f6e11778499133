"""The socket that agents connect to. It sends each rank its whole desired state, on every command and heartbeat."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

import zmq
import zmq.asyncio
from fastapi.concurrency import run_in_threadpool
from zmq.auth.asyncio import AsyncioAuthenticator

from dumpd.controller.ranks.questions import Questions, Reply
from dumpd.controller.ranks.roster import Rank, Roster
from dumpd.core.errors import DumpdError
from dumpd.protocol.curve import keys_from
from dumpd.protocol.messages import (
    HEARTBEAT_SECONDS,
    MAX_WIRE_BYTES,
    Answer,
    Chunk,
    Desired,
    ProtocolError,
    Receipt,
    Result,
    Status,
    VersionError,
    decode,
    decode_header,
)
from dumpd.protocol.topics import Arguments, Topic

logger = logging.getLogger("dumpd")

Item = TypeVar("Item")
Collect = Callable[[Chunk, bytes], Awaitable[Receipt]]

_TICK_SECONDS = HEARTBEAT_SECONDS / 2
_REJECTION_SECONDS = 30.0
_MAX_REJECTIONS = 8
_MESSAGES_A_TURN = 32
_QUEUED_A_PEER = 16
_MAX_CHUNKS_IN_MEMORY = 256
_HANDSHAKE_FAILED = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_NO_WAIT, _FIRST_FRAME = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


class Hub:
    """Sends and receives the agents' messages, and keeps the roster up to date with what it hears."""

    def __init__(self, host: str, port: int, rank_timeout: float, token: str | None) -> None:
        self.roster = Roster(rank_timeout)
        self.desired_for: Callable[[Iterable[Rank], int], Iterable[tuple[Desired, list[Rank]]]] = lambda *_: ()
        """Given ranks and a serial, it gives each desired state with the ranks that share it."""
        self.on_change: Callable[[Rank | None], None] = lambda rank: None
        """Called with the rank that spoke, or with None as time passes."""
        self.rejections: dict[str, float] = {}
        """Why peers were turned away, and when that last happened."""
        # Serials start from the clock, so that an agent's answer to an earlier controller never passes for a new one.
        self._serial = time.time_ns() // 1000
        self._changed = asyncio.Event()
        self._questions = Questions()
        self._chunks: set[asyncio.Task[None]] = set()
        self._context = zmq.asyncio.Context()
        # This socket never waits, and an asyncio one would spend more on each message's future than on the message.
        self._socket: zmq.Socket[bytes] = zmq.Socket(self._context, zmq.ROUTER)
        self._may_have_messages = asyncio.Event()
        self._failures: Any = self._socket.get_monitor_socket(_HANDSHAKE_FAILED)
        self._authenticator = AsyncioAuthenticator(self._context)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        self._socket.setsockopt(zmq.MAXMSGSIZE, MAX_WIRE_BYTES)
        self._socket.setsockopt(zmq.RCVHWM, _QUEUED_A_PEER)
        self._socket.setsockopt(zmq.BACKLOG, 4096)
        self._socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
        self._socket.setsockopt(zmq.IPV6, ":" in host)
        if token is not None:
            keys_from(token).secure_controller(self._socket)
            self._authenticator.configure_curve_callback(credentials_provider=keys_from(token))
            self._authenticator.start()
        try:
            self._socket.bind(f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}")
        except zmq.ZMQError as error:
            self.close()
            raise DumpdError(
                f"Cannot listen for agents on {host}, port {port}: {zmq.strerror(error.errno or 0)}. "
                "Stop what uses it, or choose another with --agent-port."
            ) from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    async def run(self, collect: Collect) -> None:
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        loop.add_reader(descriptor, self._may_have_messages.set)
        self._may_have_messages.set()
        try:
            await asyncio.gather(self._listen(collect), self._beat(), self._watch_handshakes())
        finally:
            loop.remove_reader(descriptor)

    def close(self) -> None:
        for task in self._chunks:
            task.cancel()
        self._socket.disable_monitor()
        self._authenticator.stop()
        self._socket.close(linger=0)
        self._context.destroy(linger=0)

    async def sync(self, ranks: list[Rank], timeout: float | None = None) -> list[Rank]:
        """Send these ranks their desired state and wait for their answers. Returns those that gave none."""
        self._serial += 1
        serial = self._serial
        self.publish(ranks)
        await self.until(
            lambda: all(rank.status.serial >= serial or not rank.alive for rank in ranks),
            timeout or self.roster.rank_timeout,
        )
        return [rank for rank in ranks if rank.status.serial < serial]

    async def ask(
        self, ranks: list[Rank], topic: Topic[Arguments, Result], arguments: Arguments
    ) -> list[Reply[Result]]:
        """Asks each rank a question, and returns their replies in order. A rank that did not answer gets a reason."""
        with self._questions.posed(ranks, topic, arguments) as inquiry:
            self.publish([rank for rank in ranks if rank.alive])
            await self.until(inquiry.is_over, self.roster.rank_timeout)
        # Unpacking runs on FastAPI's threads, because a hung disk can use up asyncio's.
        return await run_in_threadpool(inquiry.replies)

    async def until(self, condition: Callable[[], bool], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not condition():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), left)
        return True

    def publish(self, ranks: Iterable[Rank]) -> None:
        for desired, alike in self.desired_for(ranks, self._serial):
            plain = desired.encode()
            for rank in alike:
                questions = self._questions.open_for(rank)
                message = desired.model_copy(update={"questions": questions}).encode() if questions else plain
                rank.connected &= self._send(bytes.fromhex(rank.boot_id), message)

    def _send(self, peer: bytes, message: bytes) -> bool:
        """Returns False if the peer's connection has closed.

        A full queue drops the message, which costs nothing, since the next one repeats the whole state.
        """
        self._may_have_messages.set()  # Sending uses up the signal that a message has arrived.
        try:
            self._socket.send(peer, _FIRST_FRAME)
            self._socket.send(message, _NO_WAIT)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True

    async def _listen(self, collect: Collect) -> None:
        """Takes in only each rank's newest status, so that a controller that is short of CPU time still keeps up."""
        while True:
            await self._may_have_messages.wait()
            newest: dict[bytes, zmq.Frame] = {}
            async for sender, message, *data in _in_turns(self._waiting_messages()):
                if not data and sender.bytes.hex() in self.roster.ranks:
                    newest[sender.bytes] = message
                else:
                    self._take(sender.bytes, message, data, collect)
            async for peer, message in _in_turns(newest.items()):
                self._take(peer, message, [], collect)

    def _waiting_messages(self) -> Iterator[list[zmq.Frame]]:
        """It ends even if messages keep coming."""
        for _ in range(_QUEUED_A_PEER * (len(self.roster.ranks) + 1)):
            try:
                yield self._socket.recv_multipart(_NO_WAIT, copy=False)
            except zmq.Again:
                self._may_have_messages.clear()
                return

    def _take(self, peer: bytes, message: zmq.Frame, data: list[zmq.Frame], collect: Collect) -> None:
        try:
            if not data:
                status = decode(Status, message.bytes)
                if not _was_handed_over(peer):
                    self._notify(self.roster.hear(peer.hex(), status, time.monotonic()))
            elif isinstance(header := decode_header(message.bytes), Answer):
                self._questions.hear(peer.hex(), header, data[0].bytes)
                self._wake_waiters()
            elif len(self._chunks) < _MAX_CHUNKS_IN_MEMORY:
                task = asyncio.create_task(self._deliver(peer, header, data[0].bytes, collect))
                self._chunks.add(task)
                task.add_done_callback(self._chunks.discard)
        except ProtocolError as error:
            self._note_rejection(f"Ignoring an agent at {_address_of(message)}. {error}")
            if isinstance(error, VersionError):
                self._send(peer, Desired(serial=self._serial).encode())  # The agent then warns too.

    async def _deliver(self, peer: bytes, chunk: Chunk, data: bytes, collect: Collect) -> None:
        with contextlib.suppress(DumpdError):  # The disk is slow, and the rank will ask again.
            self._send(peer, (await collect(chunk, data)).encode())

    async def _beat(self) -> None:
        while True:
            slept_at = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            if (overslept := time.monotonic() - slept_at - _TICK_SECONDS) > _TICK_SECONDS:
                self.roster.discount_pause(overslept, time.monotonic())
            # Sending is also how a closed connection comes to light.
            self.publish(self.roster.to_address(time.monotonic()))
            self.roster.age(now := time.monotonic())
            self.rejections = {text: at for text, at in self.rejections.items() if now - at < _REJECTION_SECONDS}
            self._notify(None)

    async def _watch_handshakes(self) -> None:
        while True:
            await self._failures.recv_multipart()
            self._note_rejection(
                "An agent failed its handshake. Give the agents and the controller the same DUMPD_TOKEN."
            )
            await asyncio.sleep(0)

    def _note_rejection(self, reason: str) -> None:
        if reason not in self.rejections:
            if len(self.rejections) >= _MAX_REJECTIONS:
                return
            logger.warning("%s", reason)
        self.rejections[reason] = time.monotonic()

    def _notify(self, rank: Rank | None) -> None:
        try:
            self.on_change(rank)
        except Exception:
            logger.exception("Could not apply a rank's status")
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()


async def _in_turns(items: Iterable[Item]) -> AsyncIterator[Item]:
    """Lets other tasks run first, and now and then, since a steady stream of messages must not starve HTTP."""
    for count, item in enumerate(items):
        if count % _MESSAGES_A_TURN == 0:
            await asyncio.sleep(0)
        yield item


def _was_handed_over(sender: bytes) -> bool:
    """When a rank dials again, libzmq gives its old connection a made-up id, and still delivers what waited there."""
    return sender.startswith(b"\0")


def _address_of(frame: zmq.Frame) -> str:
    try:
        return str(frame.get("Peer-Address"))
    except zmq.ZMQError:
        return "an unknown address"
