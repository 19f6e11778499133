"""Who may use the controller, what a request can reach, and what is recorded of it."""

import json
import ssl
import stat

import httpx
import pytest
import torch
import trustme
import zmq

import dumpd
from dumpd.controller.api import link_cookie
from dumpd.controller.api.server import listening_address
from dumpd.protocol.curve import keys_from
from dumpd_client import ControllerError, DumpClient, DumpClientError, UnreachableError
from tests.protocol.test_messages import STATUS
from tests.support.cable import Cable
from tests.support.captures import dumped
from tests.support.models import mlp
from tests.support.processes import Controller, new_job, run_dumpd, wait_until

TOKEN = "a-token-that-must-stay-secret"


@pytest.fixture(scope="module")
def guarded_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    with Controller(folder / "dumps", "--log-format", "json", log=folder / "log", DUMPD_TOKEN=TOKEN) as running:
        yield running


@pytest.fixture
def guarded(guarded_process):
    yield guarded_process
    guarded_process.detach_all()


def ask(controller, method, path, **options):
    """It gives plain HTTP no certificates, since loading them takes longer than the request."""
    no_certificates = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.request(method, controller.url + path, trust_env=False, verify=no_certificates, **options)


def test_any_address_but_loopback_needs_a_token():
    assert listening_address("--host", "localhost", None) == "127.0.0.1"
    assert listening_address("--host", "0.0.0.0", TOKEN) == "0.0.0.0"
    with pytest.raises(dumpd.DumpdError, match=r"--agent-host :: is not a loopback address.*DUMPD_TOKEN"):
        listening_address("--agent-host", "::", None)


def test_every_route_but_the_probes_needs_the_token(guarded):
    spec = guarded.http.get("/openapi.json").json()["paths"]
    routes = [(method, path.replace("{", "").replace("}", "")) for path in spec for method in spec[path]]
    for method, path in [*routes, ("get", "/docs"), ("get", "/openapi.json"), ("get", "/nothing")]:
        for headers in ({}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": b"Basic \xff"}):
            expected = 200 if path in ("/healthz", "/readyz") else 401
            assert ask(guarded, method, path, headers=headers).status_code == expected, path
    assert ask(guarded, "get", "/state", auth=("anyone", TOKEN)).status_code == 200


def test_the_pages_cookie_opens_links_and_nothing_else(guarded, monkeypatch):
    session = ask(guarded, "PUT", "/session", auth=("", TOKEN))
    ((name, value),), key = session.cookies.items(), session.json()["link"]

    def status(method, path, value, link=key):
        return ask(guarded, method, path, params={"link": link}, headers={"Cookie": f"{name}={value}"}).status_code

    links = ("/docs", "/compare/abc/report.html", "/captures/job/c1/archive")
    assert [status("GET", path, value) for path in links] == [200, 404, 404]
    # Every other server on this host receives the cookie, and whoever is sent a link has its key.
    seen = ("", "é", value, value.partition(".")[2][:32], name)
    assert {status("GET", path, value, link) for path in (*links[1:], "/compare/abc") for link in seen} == {401}
    assert {status("GET", path, "") for path in links} == {401}
    others = [("GET", "/state"), ("PUT", "/session"), ("DELETE", "/compare/abc"), ("PUT", "/captures/job/c1/archive")]
    assert {status(*each, value) for each in others} == {401}

    foreign = link_cookie.LinkCookie("another token").issue()
    monkeypatch.setattr(link_cookie, "LIFETIME_SECONDS", -1)
    expired = link_cookie.LinkCookie(TOKEN).issue()
    assert {status("GET", "/docs", each) for each in (foreign, expired, f"9{value}", "", TOKEN)} == {401}


def test_the_client_finds_the_token_and_never_shows_it(guarded, tmp_path, monkeypatch):
    with pytest.raises(ControllerError, match=r"token is missing\. Set DUMPD_TOKEN"):
        DumpClient(guarded.url).state()
    assert DumpClient(guarded.url.replace("://", f"://:{TOKEN}@")).captures(job="none") == []
    with pytest.raises(UnreachableError) as refusal:
        DumpClient(f"ftp://:{TOKEN}@localhost")
    assert TOKEN not in str(refusal.value)

    monkeypatch.setenv("DUMPD_TOKEN_FILE", str(file := tmp_path / "token"))
    with pytest.raises(DumpClientError, match="cannot be read"):
        DumpClient(guarded.url)
    file.write_text(TOKEN, "utf-16")
    with pytest.raises(DumpClientError, match="is not UTF-8"):
        DumpClient(guarded.url)
    file.write_text(f"{TOKEN}\r\n", "utf-8-sig")
    assert DumpClient(guarded.url).captures(job="none") == []


@pytest.mark.parametrize("content", [b"", b"two words", TOKEN.encode("utf-16"), None])
def test_a_token_file_that_holds_no_token_does_not_start_an_open_controller(tmp_path, content):
    if content is not None:
        (tmp_path / "token").write_bytes(content)
    done = run_dumpd("serve", "--dir", tmp_path, "--port", 0, "--agent-port", 0, DUMPD_TOKEN_FILE=tmp_path / "token")
    assert (done.returncode, done.stderr.startswith("dumpd: DUMPD_TOKEN_FILE")) == (2, True)


def test_the_agents_link_is_encrypted_with_the_files_that_it_carries(guarded, tmp_path, monkeypatch):
    for name, value in {"TOKEN": TOKEN, "SPOOL": "true", "DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"DUMPD_{name}", value)
    with Cable(guarded.address) as cable:
        agent = dumpd.attach(model := torch.nn.Identity(), job="confidential", controller=cable.address)
        wait_until(lambda: guarded.live_ranks("confidential"))
        with guarded.client.capture(job="confidential") as capture:
            model(torch.tensor(list(b"a private prompt" * 1000), dtype=torch.uint8))
        agent.detach()
    assert (capture.status, len(cable.sent) > 16_000) == ("complete", True)
    assert not any(secret in cable.sent for secret in (b"private", b"confidential", TOKEN.encode()))


@pytest.mark.parametrize("token", ["", "another-token"], ids=["none", "wrong"])
def test_an_agent_without_the_token_is_turned_away_and_both_sides_say_why(guarded, monkeypatch, caplog, token):
    monkeypatch.setenv("DUMPD_TOKEN", token)
    agent = dumpd.attach(model := mlp(), job=(job := new_job()), controller=guarded.address)
    wait_until(lambda: "Give it the controller's DUMPD_TOKEN" in caplog.text)
    wait_until(lambda: "same DUMPD_TOKEN" in " ".join(guarded.client.state().warnings))
    assert (guarded.job(job), model(torch.ones(4)).shape) == (None, (4,))
    agent.detach()


def test_an_agent_waits_for_its_token_file(guarded, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DUMPD_TOKEN_FILE", str(file := tmp_path / "token"))
    agent = dumpd.attach(_model := mlp(), job=(job := new_job()), controller=guarded.address)
    wait_until(lambda: "cannot be read" in caplog.text)
    file.write_text(TOKEN)
    assert wait_until(lambda: guarded.live_ranks(job)) == 1
    agent.detach()


def test_the_controllers_public_key_alone_admits_no_agent(guarded):
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.curve_serverkey = zmq.curve_public(keys_from(TOKEN).controller_secret)
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        stranger.linger = 0
        with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            stranger.connect(guarded.address)
            stranger.send(STATUS)
            assert refusals.poll(30_000)
            stranger.disable_monitor()
    assert guarded.job("canary") is None


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("POST", {"Origin": "http://example.test"}, 403),
        ("POST", {"Origin": "null"}, 403),
        ("POST", {"Origin": "http://127.0.0.1:1"}, 403),
        ("OPTIONS", {"Origin": "http://example.test", "Access-Control-Request-Method": "POST"}, 403),
        ("POST", {"Host": "rebound.test:7460", "Origin": "http://rebound.test:7460"}, 403),
        ("GET", {"Host": "rebound.test:7460"}, 403),
        ("POST", {"Host": "rebound.test", "Origin": "http://rebound.test", "Sec-Fetch-Site": "same-origin"}, 403),
        # Through a proxy that rewrites Host. Browsers send no Sec-Fetch-Site to a name over plain HTTP.
        ("POST", {"Origin": "http://rebound.test"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ("POST", {"Host": "localhost:9000", "Origin": "http://localhost:9000", "Sec-Fetch-Site": "same-origin"}, 200),
        ("POST", {"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}, 200),
        ("POST", {"Origin": "https://other.proxy.test", "Sec-Fetch-Site": "same-site"}, 403),
        ("GET", {"Host": "[::1]:9000"}, 200),
    ],
)
def test_a_page_of_another_origin_can_neither_command_nor_read(controller, method, headers, status):
    answer = controller.http.request(method, "/state" if method == "GET" else "/reset", headers=headers)
    assert (answer.status_code, "access-control-allow-origin" in answer.headers) == (status, False)
    assert answer.headers["cross-origin-resource-policy"] == "same-origin"


def test_tls_passes_through_to_uvicorn(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.cert_pem.write_to_path(trusted := tmp_path / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "own.pem")
    authority.configure_trust(tls)
    with Controller(tmp_path / "dumps", "--ssl-certfile", own, tls=tls) as controller:
        assert (controller.url[:8], controller.client.health()) == ("https://", True)
        assert run_dumpd("status", "--url", controller.url, SSL_CERT_FILE=trusted).returncode == 0
        with pytest.raises(UnreachableError, match="Set SSL_CERT_FILE"):
            DumpClient(controller.url).health()

    flags = ("--ssl-certfile", own, "--ssl-ca-certs", trusted, "--ssl-cert-reqs", "2")
    with Controller(tmp_path / "dumps", *flags, tls=tls) as controller:
        with pytest.raises(UnreachableError):
            controller.client.health()
        authority.issue_cert("operator").configure_cert(tls)
        assert controller.client.health()

    done = run_dumpd("serve", "--dir", tmp_path, "--port", 0, "--agent-port", 0, "--ssl-certfile", tmp_path / "none")
    assert (done.returncode, done.stderr.startswith("dumpd: TLS cannot be set up")) == (2, True)


@pytest.mark.parametrize("linked", ["", "c1", "c1/local.rank0", "c1/local.rank0/manifest.json"])
def test_no_request_follows_a_symlink_out_of_the_folder(controller, tmp_path, linked):
    outside = tmp_path / "job"
    outside.mkdir()
    dumped(tmp_path, {"secret": torch.ones(2)}).path.rename(outside / "c1")
    link = controller.folder / (job := new_job()) / linked
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(outside / linked)
    before = sorted(outside.rglob("*"))

    for method, path in [("GET", "/tensors"), ("GET", "/archive"), ("PUT", "/pin"), ("PUT", "/archive")]:
        assert controller.http.request(method, f"/captures/{job}/c1{path}").status_code == 409
    assert "symlink" in controller.http.post("/compare", json={"baseline": f"{job}/c1", "target": job}).text
    assert not any(capture.tensors for capture in controller.client.captures(job=job))
    controller.http.delete(f"/captures/{job}/c1")
    assert sorted(outside.rglob("*")) == before


def test_no_capture_is_written_through_a_symlink(controller, tmp_path):
    job = controller.attach(mlp())
    (controller.folder / job).symlink_to(tmp_path)
    with pytest.raises(ControllerError, match="is a symlink"):
        controller.client.enable(job=job)
    assert list(tmp_path.iterdir()) == []


def test_everything_is_private_and_the_group_can_write_each_folder(own_controller):
    job = own_controller.attach(model := mlp())
    for _ in range(2):
        own_controller.client.step()
        model(torch.ones(4))
    own_controller.client.compare(f"{job}/c1", job)
    paths = [own_controller.folder, *own_controller.folder.rglob("*")]

    assert [path for path in paths if path.stat().st_mode & stat.S_IRWXO] == []
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths if path.is_dir()} == {0o770}


def test_commands_are_audited_and_no_log_shows_the_token(guarded, monkeypatch):
    monkeypatch.setenv("DUMPD_TOKEN", TOKEN)
    job = guarded.attach(mlp())
    audit = guarded.folder / ".dumpd" / "audit.log"
    guarded.client.enable(job=job, filter=f'phase == "{TOKEN}"', name=TOKEN)
    guarded.http.post(f"/reset?token={TOKEN}")
    guarded.http.post("/configure", json={"token": TOKEN})
    ask(guarded, "DELETE", f"/captures/{job}/{TOKEN}", headers={"X-Forwarded-For": "elsewhere"})
    guarded.client.disable(job=job)

    def latest():
        return [json.loads(line) for line in audit.read_text().splitlines()[-4:]]

    wait_until(lambda: audit.exists() and latest())
    wait_until(lambda: latest()[-1]["body"] == {"enable": False, "job": job})
    assert [(each["method"], each["path"], each["status"], each["client"]) for each in latest()] == [
        ("POST", "/configure", 200, "127.0.0.1"),
        ("POST", "/reset", 400, "127.0.0.1"),
        ("POST", "/configure", 400, "127.0.0.1"),
        ("POST", "/configure", 200, "127.0.0.1"),
    ]
    assert latest()[0]["body"]["filter"] == 'phase == "[token]"'
    wait_until(lambda: guarded.logged(r"\[token\] ended"))
    assert guarded.logged(rf"DELETE /captures/{job}/\[token\] from 127.0.0.1: 401")
    assert TOKEN not in audit.read_text() + guarded.log.read_text()
    assert all({"time", "level", "message"} <= json.loads(line).keys() for line in guarded.log.read_text().splitlines())
