"""The manifests' own commands and variables capture a model, and their limits keep a pod from being evicted."""

import contextlib
import io

import distributed
import httpx
import pytest
import yaml

from dumpd.core.environment import parse_size
from dumpd_client import DumpClient, UnreachableError
from tests.support.pods import Cluster, containers_of
from tests.support.processes import wait_until

pytestmark = pytest.mark.deploy


def pod_spec(objects, name):
    return next(
        o["spec"]["template"]["spec"] for o in objects if o["metadata"]["name"] == name and "template" in o["spec"]
    )


def copy_of(client, capture):
    client.download_archive(capture, archive := io.BytesIO())
    archive.seek(0)
    return client.upload_archive("copies/c1", archive).id


def live_ranks(client):
    with contextlib.suppress(UnreachableError):
        return sum(rank.alive and rank.step > 0 for job in client.state().jobs for rank in job.ranks)


@pytest.mark.parametrize(
    ("name", "service", "workload", "job", "ranks"),
    [("sidecar", "canary-dumpd", "canary", "canary", 1), ("multi-node", "dumpd", "dumpd", "model", 2)],
)
def test_the_pods_capture_compare_delete_and_stop_cleanly(build, token, name, service, workload, job, ranks):
    objects = list(yaml.safe_load_all(build(name)))
    controller = containers_of(pod_spec(objects, workload))[0]
    ports = {port["name"]: port["containerPort"] for port in controller["ports"]}
    exposed = next(o["spec"]["ports"][0] for o in objects if (o["kind"], o["metadata"]["name"]) == ("Service", service))
    with Cluster() as cluster:
        cluster.start(objects)
        address = cluster.addresses[service]
        with cluster.operator.network(), DumpClient(f"{address}:{exposed['targetPort']}", token=token) as client:
            wait_until(lambda: live_ranks(client) == ranks, 120)
            for probe in (value["httpGet"] for key, value in controller.items() if key.endswith("Probe")):
                assert httpx.get(f"http://{address}:{ports[probe['port']]}{probe['path']}").status_code == 200
            assert httpx.get(f"http://{address}:{exposed['targetPort']}/state").status_code == 401

            client.step(3)
            capture = client.get_capture(job, wait=60)
            assert (capture.status, capture.steps, capture.tensors) == ("complete", 3, 30 * ranks)
            assert client.compare(copy_of(client, job), job).verdict == "match"
            assert ("dumpd_collected_bytes_total 0.0" in client.metrics()) == (name == "sidecar")
            client.delete_capture(capture.id)
            assert list((cluster.disks[f"{workload}-0"] / "dumps" / job).iterdir()) == []

        (process := cluster.processes[f"{workload}-0", "dumpd"]).terminate()
        assert process.wait() == 0
        assert [each.poll() for each in cluster.processes.values()].count(None) == ranks


def test_the_controller_has_the_dask_workers_read_its_volume(build, token):
    with Cluster() as cluster:
        cluster.start(list(yaml.safe_load_all(build("dask"))))
        controller, scheduler = (cluster.addresses[name] for name in ("dumpd", "dumpd-scheduler"))
        with (
            cluster.operator.network(),
            DumpClient(f"{controller}:7460", token=token) as client,
            distributed.Client(f"tcp://{scheduler}:8786", timeout=120, set_as_default=False) as dask,
        ):
            wait_until(lambda: live_ranks(client) == 2 and len(dask.nthreads()) == 2, 120)
            client.step(3)
            assert client.get_capture("model", wait=60).status == "complete"
            assert client.compare(copy_of(client, "model"), "model").verdict == "match"
            tasks = dask.run(lambda dask_worker: dask_worker.state.executed_count)
            assert sum(tasks.values()) > 1, "The first task only checks the set-up."


@pytest.mark.parametrize(("name", "workload"), [("sidecar", "canary"), ("multi-node", "model")])
def test_eight_ranks_cannot_overfill_the_volume_of_a_pod_that_serves(build, name, workload):
    spec = pod_spec(list(yaml.safe_load_all(build(name))), workload)
    (ceiling,) = (
        parse_size(each["value"]) for each in spec["containers"][0]["env"] if each["name"] == "DUMPD_MAX_BYTES"
    )
    flags = (flag for container in containers_of(spec) for flag in container.get("args", ()))
    # An upload is verified beside the captures that will give way to it.
    kept = next((2 * parse_size(flag.partition("=")[2]) for flag in flags if flag.startswith("--quota")), ceiling)
    assert kept + 8 * ceiling < parse_size(spec["volumes"][0]["emptyDir"]["sizeLimit"])
    assert not any({"readinessProbe", "startupProbe"} & sidecar.keys() for sidecar in spec.get("initContainers", ()))
