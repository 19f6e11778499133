"""A real kube-apiserver judges the manifests. It has no nodes, so it runs no pod."""

import contextlib
import shutil
import socket
import subprocess

import pytest
import trustme

from tests.support.processes import wait_until

pytestmark = pytest.mark.deploy


def free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if missing := [tool for tool in ("etcd", "kube-apiserver", "kubectl") if shutil.which(tool) is None]:
        pytest.skip(f"needs {', '.join(missing)}, which `make test-deploy` installs")
    folder = tmp_path_factory.mktemp("cluster")
    etcd, peers, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    (authority := trustme.CA(key_type=trustme.KeyType.RSA)).cert_pem.write_to_path(folder / "authority.pem")
    certificate = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")
    (folder / "tokens").write_text("admin,admin,admin,system:masters\n")
    commands = [
        f"etcd --data-dir data --listen-client-urls http://{etcd} --advertise-client-urls http://{etcd} "
        f"--listen-peer-urls http://{peers} --initial-advertise-peer-urls http://{peers} "
        f"--initial-cluster default=http://{peers}",
        f"kube-apiserver --etcd-servers http://{etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
        f"--secure-port {api.partition(':')[2]} --token-auth-file tokens --tls-cert-file own.pem "
        "--tls-private-key-file own.pem --service-account-key-file own.pem --service-account-signing-key-file own.pem "
        f"--service-account-issuer https://{api} --endpoint-reconciler-type none",
    ]

    def run(arguments, manifests=None):
        access = f"--server https://{api} --token admin --certificate-authority authority.pem --cache-dir cache"
        command = ["kubectl", "--kubeconfig", "/dev/null", *access.split(), *arguments.split()]
        return subprocess.run(command, input=manifests, capture_output=True, text=True, cwd=folder)

    with (folder / "log").open("w") as log, contextlib.ExitStack() as running:
        for command in commands:
            process = running.enter_context(subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log))
            running.callback(process.kill)
        wait_until(lambda: process.poll() is not None or run("get namespace default").returncode == 0, 120)
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        assert run("label namespace default pod-security.kubernetes.io/warn=restricted").returncode == 0
        yield lambda manifests: run("apply --dry-run=server --warnings-as-errors --output name -f -", manifests)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("sidecar", "deployment networkpolicy secret service"),
        ("multi-node", "networkpolicy secret service service statefulset statefulset"),
        ("dask", "deployment networkpolicy service statefulset " * 2 + "secret service"),
    ],
)
def test_the_manifests_are_accepted_at_the_restricted_level(kubectl, build, name, kinds):
    done = kubectl(build(name))
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(line.partition("/")[0].partition(".")[0] for line in done.stdout.split()) == sorted(kinds.split())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("restartPolicy: Always", "", "livenessProbe: Forbidden"), ("runAsNonRoot: true", "", "PodSecurity")],
)
def test_the_api_server_does_refuse_mistakes(kubectl, build, old, new, cause):
    done = kubectl(build("sidecar").replace(old, new))
    assert (done.returncode, cause in done.stderr) == (1, True)
