"""Starting, stopping and restarting the controller."""

import sqlite3

import torch
import zmq

import dumpd
from dumpd.protocol.messages import MAX_WIRE_BYTES
from tests.support.models import mlp
from tests.support.processes import run_dumpd, wait_until


def test_a_restart_keeps_settings_results_and_the_running_capture(own_controller):
    job = own_controller.attach(model := mlp())
    own_controller.client.step(job=job)
    model(torch.ones(4))
    summary = own_controller.client.compare(own_controller.copy_of(job), job)
    own_controller.client.enable(job=job, filter='kind == "output"')
    model(torch.ones(4))

    own_controller.kill()
    model(torch.ones(4))
    own_controller.start()
    wait_until(lambda: own_controller.live_ranks(job))
    model(torch.ones(4))

    state = own_controller.job(job)
    assert (state.enabled, state.capture, state.settings["filter"]) == (True, f"{job}/c2", 'kind == "output"')
    own_controller.client.disable()
    capture = own_controller.finished(job)
    assert (capture.status, capture.steps) == ("complete", 3)
    assert own_controller.client.get_comparison(summary.id) == summary


def test_a_database_that_cannot_be_opened_is_shown_and_costs_no_result(own_controller):
    job = own_controller.attach(model := mlp())
    own_controller.client.step()
    model(torch.ones(4))
    summary = own_controller.client.compare(own_controller.copy_of(job), job)
    own_controller.process.terminate()
    own_controller.process.wait()
    own_controller.kill()
    aside = (file := own_controller.folder / ".dumpd" / "state.db").rename(file.with_name("aside"))
    file.mkdir()
    own_controller.start()
    assert "state.db" in own_controller.client.state().warnings[0]

    own_controller.kill()
    file.rmdir()
    aside.rename(file)
    own_controller.start()
    assert own_controller.client.records(summary.id).total


def test_an_agent_may_start_first_and_ends_its_capture_without_a_controller(own_controller):
    own_controller.kill()
    agent = dumpd.attach(model := mlp(), job="early", controller=own_controller.address)
    own_controller.start()
    wait_until(lambda: own_controller.live_ranks("early"))
    own_controller.client.step(2)
    own_controller.kill()
    for _ in range(5):
        model(torch.ones(4))

    wait_until(lambda: dumpd.load(own_controller.folder / "early" / "c1").status == "complete")
    assert dumpd.load(own_controller.folder / "early" / "c1").steps == 2
    agent.detach()


def test_rubbish_on_the_agent_port_is_ignored(controller):
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(controller.address)
        for frames in ([b""], [b"\xff", b"{}"], [b'{"protocol": 99}'], [b'{"protocol": 1, "identity": 5}']):
            stranger.send_multipart(frames)
    job = controller.attach(mlp())
    controller.client.enable(job=job)
    assert controller.job(job).enabled


def test_an_oversized_message_costs_only_its_senders_connection(controller):
    job = controller.attach(mlp())
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        with stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED) as closings:
            stranger.connect(controller.address)
            stranger.send(bytes(MAX_WIRE_BYTES + 1))
            assert closings.poll(30_000)
            stranger.disable_monitor()
    assert controller.client.enable(job=job).jobs


def test_what_is_in_use_is_refused_and_sigterm_stops_it_cleanly(own_controller, tmp_path):
    ports = [address.rpartition(":")[2] for address in (own_controller.url, own_controller.address)]
    for flags, cause in (
        (("--dir", own_controller.folder), "Another controller is using"),
        (("--port", ports[0]), "another with --port"),
        (("--agent-port", ports[1]), "another with --agent-port"),
    ):
        done = run_dumpd("serve", "--dir", tmp_path / "other", "--port", 0, "--agent-port", 0, *flags)
        assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    own_controller.process.terminate()
    assert own_controller.process.wait() == 0


def test_a_newer_database_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / ".dumpd").mkdir()
    database = sqlite3.connect(tmp_path / ".dumpd" / "state.db")
    database.execute("PRAGMA user_version = 2")
    database.close()
    done = run_dumpd("serve", "--dir", tmp_path, "--port", 0, "--agent-port", 0)
    assert (done.returncode, "has version 2" in done.stderr) == (2, True)
