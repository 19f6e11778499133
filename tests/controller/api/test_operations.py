"""Probes, metrics, shutdown, and peers of another version."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import zmq
from prometheus_client.parser import text_string_to_metric_families

import dumpd
from dumpd.protocol.messages import CaptureOrder, Desired, Status, decode
from dumpd_client import ConflictError
from tests.protocol.test_messages import STATUS
from tests.support.models import Function, mlp
from tests.support.processes import wait_until


def figures(controller, job):
    samples = (
        each for family in text_string_to_metric_families(controller.client.metrics()) for each in family.samples
    )
    own = (each for each in samples if each.labels.get("dumpd_job") == job)
    return {each.name + each.labels.get("state", ""): each.value for each in own}


@pytest.fixture
def stand_in():
    """A socket in the controller's place."""
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.bind("tcp://127.0.0.1:*")
        yield socket


def test_metrics_count_ranks_bytes_drops_and_dumpds_own_time(controller):
    def slow(value):
        time.sleep(0.5)
        return value, torch.empty(1, device="meta")

    job = controller.attach(model := Function(slow))
    started = time.perf_counter()
    with controller.client.capture(job=job) as capture:
        model(torch.ones(1000))
        in_model = time.perf_counter() - started

    found = figures(controller, job)
    assert 0 < found.pop("dumpd_rank_hook_seconds_total") < in_model - 0.5
    assert found == {
        "dumpd_ranksalive": 1,
        "dumpd_rankslost": 0,
        "dumpd_capturing": 0,
        "dumpd_rank_queue_bytes": 0,
        "dumpd_rank_queue_limit_bytes": 256 * 2**20,
        "dumpd_rank_spool_bytes": 0,
        "dumpd_rank_written_bytes_total": capture.bytes,
        "dumpd_rank_dropped_tensors_total": 1,
    }
    controller.detach_all()
    assert figures(controller, job) == {"dumpd_ranksalive": 0, "dumpd_rankslost": 1, "dumpd_capturing": 0}
    assert controller.client.ready()


def test_sigterm_answers_held_requests_and_leaves_the_capture_running(own_controller):
    job = own_controller.attach(model := mlp())
    own_controller.client.step()
    with ThreadPoolExecutor(1) as pool, own_controller.http.stream("GET", "/healthz"):
        sent = []
        trace = {"trace": lambda event, info: sent.append(event)}
        held = pool.submit(own_controller.http.get, f"/captures/{job}/c1?wait=50", extensions=trace)
        wait_until(lambda: "http11.receive_response_headers.started" in sent)
        own_controller.client.captures()
        own_controller.process.terminate()
        assert (held.result().json()["status"], own_controller.process.wait()) == ("recording", 0)

    model(torch.ones(4))
    assert wait_until(lambda: dumpd.load(own_controller.folder / job / "c1").status == "complete")


def test_an_agent_of_another_protocol_is_named_in_the_state_and_told_so(own_controller):
    with zmq.Context() as context, context.socket(zmq.DEALER) as newer:
        newer.rcvtimeo, newer.linger = 30_000, 0
        newer.connect(own_controller.address)
        newer.send(STATUS.replace(b'"protocol":1', b'"protocol":2,"release":"9.0"'))
        assert json.loads(newer.recv())["protocol"] == 1

    (warning,) = own_controller.client.state().warnings
    assert warning.startswith("Ignoring an agent at 127.0.0.1. It runs dumpd '9.0', which speaks protocol 2")
    with pytest.raises(ConflictError, match=r"No job has live ranks.*Install the same release"):
        own_controller.client.enable()


def test_an_agent_says_that_its_controller_does_not_fit(stand_in, caplog):
    agent = dumpd.attach(model := mlp(), controller=stand_in.last_endpoint.decode())
    boot_id, _ = stand_in.recv_multipart()
    stand_in.send_multipart([boot_id, b'{"protocol": 2, "release": "9.0"}'])
    wait_until(lambda: "ignores the controller. It runs dumpd '9.0', which speaks protocol 2" in caplog.text)
    assert model(torch.ones(4)).shape == (4,)
    agent.detach()


def test_an_agent_refuses_a_capture_with_a_setting_that_it_does_not_know(stand_in):
    agent = dumpd.attach(_model := mlp(), controller=stand_in.last_endpoint.decode())
    boot_id, _ = stand_in.recv_multipart()
    order = CaptureOrder(token="t", name="c1", folder="none", settings={"enable": True, "later": 1}, seal_within=4)
    stand_in.send_multipart([boot_id, Desired(serial=1, order=order).encode()])
    (window,) = wait_until(lambda: decode(Status, stand_in.recv_multipart()[1]).windows)
    assert "which has no setting later. Install the same release" in window.failure
    agent.detach()
