"""Runs a manifest's pods as local processes, with their own commands, variables, users, names and ports.

Each pod is a host on one bridge, with a disk of its own. Only the paths of mounts and of the image's files change.
"""

import base64
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.hosts import Host
from tests.support.processes import ROOT

_DOCKERFILES = {"dumpd": "deploy/Dockerfile", "model-server": "deploy/example/Dockerfile"}


def containers_of(spec):
    return [*spec.get("initContainers", ()), *spec["containers"]]


class Cluster(contextlib.ExitStack):
    def start(self, objects):
        """`self.operator` is then a host that reaches every pod, and `self.addresses` has the cluster's names."""
        self.addresses, self.processes, self.disks = {}, {}, {}
        self._objects = objects
        # Not among the tests' own folders, which other users cannot enter.
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._folder.chmod(0o755)
        self.operator = self.enter_context(Host())
        for command in ("link add switch type bridge", "address add 10.77.0.1/24 dev switch", "link set switch up"):
            self.operator.run(f"ip {command}")
        workloads = [each for each in objects if "template" in each.get("spec", ())]
        pods = [(each, index) for each in workloads for index in range(each["spec"].get("replicas", 1))]
        for number, (workload, index) in enumerate(pods, 2):
            self._name(workload, index, f"10.77.0.{number}")
        (self._folder / "hosts").write_text("".join(f"{at} {name}\n" for name, at in self.addresses.items()))
        for number, (workload, index) in enumerate(pods, 2):
            self._start_pod(workload, index, number)

    def _name(self, workload, index, address):
        pod, labels = f"{workload['metadata']['name']}-{index}", workload["spec"]["template"]["metadata"]["labels"]
        self.addresses[pod] = address
        for service in (each for each in self._objects if each["kind"] == "Service"):
            if service["spec"]["selector"].items() <= labels.items():
                self.addresses[name := service["metadata"]["name"]] = address
                if workload["spec"].get("serviceName") == name:
                    self.addresses[f"{pod}.{name}"] = address

    def _start_pod(self, workload, index, number):
        pod, spec = f"{workload['metadata']['name']}-{index}", workload["spec"]["template"]["spec"]
        host = self.enter_context(Host())
        self.operator.run(f"ip link add port{number} type veth peer name eth0 netns {host.pid}")
        self.operator.run(f"ip link set port{number} master switch up")
        host.run(f"ip address add {self.addresses[pod]}/24 dev eth0")
        host.run("ip link set eth0 up")
        host.run(f"mount --bind {self._folder / 'hosts'} /etc/hosts")
        disk = self.disks[pod] = host.mount(self._folder / "volumes", "2g")
        claims = [claim["metadata"] for claim in workload["spec"].get("volumeClaimTemplates", ())]
        for volume in (*spec["volumes"], *claims):
            self._make_volume(disk / volume["name"], volume, spec["securityContext"]["fsGroup"])
            source = volume.get("persistentVolumeClaim") or (
                volume in claims and {"claimName": f"{volume['name']}-{pod}"}
            )
            if source:
                self._mount_claim(host, volume["name"], source, spec["securityContext"]["fsGroup"])
        for container in containers_of(spec):
            process = self._start_container(host, spec, container, index, self.addresses[pod])
            self.processes[pod, container["name"]] = self.enter_context(process)
            self.callback(process.kill)

    def _mount_claim(self, host, name, source, group):
        if not (folder := self._folder / source["claimName"]).exists():
            self._make_volume(folder, {}, group)
        host.run(
            f"mount --bind -o {'ro' if source.get('readOnly') else 'rw'} {folder} {self._folder / 'volumes' / name}"
        )

    def _make_volume(self, folder, volume, group):
        folder.mkdir()
        os.chown(folder, 0, group)
        folder.chmod(0o2770)
        if secret := volume.get("secret"):
            (found,) = (each for each in self._objects if each["metadata"]["name"] == secret["secretName"])
            for name, content in found["data"].items():
                (folder / name).write_bytes(base64.b64decode(content))
                (folder / name).chmod(secret["defaultMode"])

    def _start_container(self, host, spec, container, index, address):
        dockerfile = (ROOT / _DOCKERFILES[container["image"].partition(":")[0]]).read_text()
        paths = {mount["mountPath"]: self._folder / "volumes" / mount["name"] for mount in container["volumeMounts"]}
        paths |= {inside: ROOT / source for source, inside in re.findall(r"^COPY (\S+) (\S+)$", dockerfile, re.M)}

        def moved(text):
            text = text.replace("$(POD_IP)", address)
            return re.sub(f"(?:^|(?<==))({'|'.join(paths)})(?=/|$)", lambda found: str(paths[found[1]]), text)

        program, *arguments = container.get("command") or json.loads(
            re.search(r"^ENTRYPOINT (.*)$", dockerfile, re.M)[1]
        )
        variables = {each["name"]: moved(each.get("value", str(index))) for each in container["env"]}
        user, group = container["securityContext"]["runAsUser"], spec["securityContext"]["fsGroup"]
        # It may read anything, since Python may be installed in root's home. It writes only what its user may.
        as_user = f"setpriv --reuid {user} --regid {user} --groups {group} "
        as_user += "--inh-caps +dac_read_search --ambient-caps +dac_read_search"
        command = [Path(sys.executable).with_name(program), *map(moved, [*arguments, *container.get("args", ())])]
        environment = {"PATH": os.environ["PATH"], **variables}
        return subprocess.Popen([*host.launcher, *as_user.split(), *command], env=environment)
