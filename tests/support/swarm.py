"""Agents without a model, each on a connection of its own, that speak the real protocol from one thread."""

import resource
import selectors
import threading
import time
import uuid

import zmq

from dumpd.protocol.messages import HEARTBEAT_SECONDS, Desired, Identity, Status, WindowReport, decode
from tests.support.processes import wait_until

_READABLE = int(zmq.POLLIN)


class _Agent:
    """It is idle, as between requests, and writes no files."""

    def __init__(self, context, address, identity, step):
        self.socket = context.socket(zmq.DEALER)
        self.socket.setsockopt(zmq.ROUTING_ID, uuid.uuid4().hex.encode())
        # Each message has the whole state. Without this, a busy machine would fall ever further behind on old ones.
        self.socket.setsockopt(zmq.CONFLATE, 1)
        self.socket.connect(address)
        self.identity, self.step, self.serial, self.windows = identity, step, 0, {}
        self.start = None
        """The step at which it was last sealed."""
        self._heard, self._status = None, self._encode_status()

    def listen(self):
        """The socket's descriptor signals only changes, so this must also follow each send."""
        while self.socket.getsockopt(zmq.EVENTS) & _READABLE:
            if (message := self.socket.recv()) != self._heard:
                self._heard = message
                self._obey(decode(Desired, message))

    def beat(self):
        self.socket.send(self._status)
        self.listen()

    def _obey(self, desired):
        before, order = (self.serial, dict(self.windows)), desired.order
        self.serial = desired.serial
        for token, window in self.windows.items():
            if window.phase != "done" and (order is None or order.token != token):
                self.windows[token] = window.model_copy(update={"phase": "done", "stop_reason": "disabled"})
        if order and order.token not in self.windows and order.start is None:
            self.windows = {
                order.token: WindowReport(token=order.token, name=order.name, phase="armed", first=self.step)
            }
        elif order and order.start is not None and self.windows[order.token].phase == "armed":
            self.start = order.start
            self.windows[order.token] = self.windows[order.token].model_copy(update={"phase": "recording"})
        if before != (self.serial, self.windows):
            self._status = self._encode_status()
            self.socket.send(self._status)

    def _encode_status(self):
        windows = list(self.windows.values())
        status = Status(identity=self.identity, serial=self.serial, step=self.step, quiet_seconds=60, windows=windows)
        return status.encode()


class Swarm:
    def __init__(self, address, job, count, ranks_each=8):
        """Each replica has run as many steps as its number says."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * count + 1024)), hard))
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, count + 1)
        self.agents, self._selector = [], selectors.DefaultSelector()
        for number in range(count):
            replica, rank = divmod(number, ranks_each)
            place = {"replica": f"r{replica}", "rank": rank, "size": ranks_each, "parallel": {"tp": (rank, ranks_each)}}
            identity = Identity(job=job, host="simulated", pid=number, **place)
            self.agents.append(_Agent(self._context, address, identity, step=replica))
        self._is_running, self._thread = True, threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        # ZMQ's own poller would visit every socket each time.
        for agent in self.agents:
            self._selector.register(agent.socket.getsockopt(zmq.FD), selectors.EVENT_READ, agent)
        began, beats = time.monotonic(), 0
        while self._is_running:
            for key, _ in self._selector.select(0.02):
                key.data.listen()
            # Their heartbeats are spread evenly over each period.
            due = int((time.monotonic() - began) / HEARTBEAT_SECONDS * len(self.agents))
            for beat in range(max(beats, due - len(self.agents)), due):
                self.agents[beat % len(self.agents)].beat()
            beats = due

    def __enter__(self):
        """Returns once the controller has spoken to each."""
        wait_until(lambda: all(agent.serial for agent in self.agents), 120)
        return self

    def __exit__(self, *exception):
        self._is_running = False
        self._thread.join()
        self._selector.close()
        self._context.destroy(linger=0)
