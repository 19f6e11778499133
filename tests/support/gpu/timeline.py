"""Streams and events, as vector clocks. Two accesses to the same bytes must be in order if either writes."""

import threading
from typing import NamedTuple

import torch

from tests.support.gpu.memory import Memory


class Access(NamedTuple):
    start: int
    end: int
    writes: bool

    def conflicts_with(self, other):
        return (self.writes or other.writes) and self.start < other.end and other.start < self.end


class _PerThread(threading.local):
    stream = None
    is_relaxed = False


class Timeline:
    """What has been queued on the device, and how much of that the host has waited for."""

    def __init__(self):
        self.lock = threading.RLock()
        self.memory = Memory(self)
        self.faults = []
        """They are collected, since the agent would swallow an exception."""
        self.launches = []
        """The stream and the name of all that was queued."""
        self.waiters = []
        self.may_wait = True
        """Whether the main thread may."""
        self.running = threading.Event()
        """While it is cleared the device is stuck, and finishes nothing."""
        self.running.set()
        self.failure = None
        """An error that has ended the device's work for good, as a kernel's assertion does."""
        self.thread = _PerThread()
        self.streams, self.captures = [], []
        self.default_stream = Stream(self)
        self._done = {}
        self._arrivals = []

    @property
    def stream(self):
        return self.thread.stream or self.default_stream

    def is_done(self, clock):
        return all(self._done.get(stream, 0) >= time for stream, time in clock.items())

    def queue(self, name, accesses, on_arrival=None):
        with self.lock:
            stream = self.stream
            stream.clock[stream] = time = stream.clock.get(stream, 0) + 1
            self.launches.append((stream, name))
            for access in accesses:
                block = self.memory.block_at(access.start)
                if not block.is_mapped or access.end > block.address + block.size:
                    self.faults.append(f"{name} touched an illegal address")
                kept = []
                for earlier in block.accesses:
                    other, at, other_name, touched = earlier
                    if at <= self._done.get(other, 0) or (other is stream and touched == access):
                        continue
                    if access.conflicts_with(touched) and at > stream.clock.get(other, 0):
                        self.faults.append(f"{name} is not ordered after {other_name} on another stream")
                    kept.append(earlier)
                block.accesses = [*kept, (stream, time, name, access)]
            if on_arrival is not None:
                self._arrivals.append((dict(stream.clock), on_arrival))

    def wait(self, clock):
        self.check_beside_capture("waited")
        self._block()
        self.finish(clock)

    def pause(self, seconds):
        """While a thread sleeps, one transfer arrives. So what it reads too soon is not there yet."""
        self._block()
        with self.lock:
            if self._arrivals and self.failure is None:
                self.finish(self._arrivals[0][0])

    def _block(self):
        if not self.may_wait and threading.current_thread() is threading.main_thread():
            self.faults.append("the model's thread waited for the device")
        self.waiters.append(threading.current_thread().name)
        assert self.running.wait(60)

    def finish(self, clock):
        with self.lock:
            join(self._done, clock)
            arrivals, self._arrivals = self._arrivals, []
            for due, arrive in arrivals:
                arrive() if self.is_done(due) else self._arrivals.append((due, arrive))

    def synchronize(self, device=None):
        if self.captures:
            self.faults.append("a thread waited for the whole device, which spoils a graph in any mode")
        clock = {}
        for stream in self.streams:
            join(clock, stream.clock)
        self.wait(clock)

    def check_beside_capture(self, deed):
        """Precedes each call that CUDA counts as potentially unsafe."""
        for capture in () if self.thread.is_relaxed else list(self.captures):
            if capture.mode == "global" or (capture.mode != "relaxed" and capture.thread is threading.current_thread()):
                self.faults.append(f"a thread {deed} while a graph was captured, which spoils the graph")


def join(clock, other):
    for stream, time in list(other.items()):
        clock[stream] = max(time, clock.get(stream, 0))


class Stream:
    device = torch.device("cpu")

    def __init__(self, timeline, device=None, priority=0):
        self._timeline = timeline
        self.clock = {}
        self.capture = None
        self.frontier = ()
        """While it captures a graph, the nodes that its next one follows."""
        self.cuda_stream = self.stream_id = len(timeline.streams)
        timeline.streams.append(self)

    def wait_event(self, event):
        if event.capture is not None:
            assert event.capture in self._timeline.captures, "it waited for an event of a finished capture"
            self.frontier = tuple(dict.fromkeys([*(self.frontier if self.capture else ()), *event.frontier]))
            self.capture = event.capture
        elif self.capture is not None:
            self._timeline.faults.append("a stream that captures a graph waited for work outside it")
        else:
            join(self.clock, event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self, event=None):
        (event := event or Event(self._timeline)).record(self)
        return event

    def query(self):
        self._timeline.check_beside_capture("queried a stream")
        return self._timeline.is_done(self.clock)

    def synchronize(self):
        self._timeline.wait(dict(self.clock))


class Event:
    def __init__(self, timeline, enable_timing=False, blocking=False):
        self._timeline = timeline
        self.clock, self.capture, self.frontier = {}, None, ()

    def record(self, stream=None):
        stream = stream or self._timeline.stream
        self.clock, self.capture, self.frontier = dict(stream.clock), stream.capture, stream.frontier

    def query(self):
        self._check_not_captured()
        self._timeline.check_beside_capture("queried an event")
        if self._timeline.failure is not None:
            raise self._timeline.failure
        if self._timeline.running.is_set():
            self._timeline.finish(self.clock)
        return self._timeline.is_done(self.clock)

    def synchronize(self):
        self._check_not_captured()
        self._timeline.wait(self.clock)

    def _check_not_captured(self):
        if self.capture is not None:
            self._timeline.faults.append("the host asked for an event that lies inside a graph")
