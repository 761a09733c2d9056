"""Hosts for servers: two network namespaces, which reach each other and nothing else."""

import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

TIMEOUT_S = 300


@dataclass
class Host:
    name: str
    address: str
    working_directory: Path
    environment: dict
    stack: ExitStack
    servers: list = field(default_factory=list)

    def _create_popen_arguments(self, command, environment):
        return {
            "args": ["ip", "netns", "exec", self.name, *map(str, command)],
            "cwd": self.working_directory,
            "env": self.environment | {name: str(value) for name, value in environment.items()},
        }

    def run_command(self, *command, **environment):
        popen_arguments = self._create_popen_arguments(command, environment)
        return subprocess.run(**popen_arguments, capture_output=True, text=True, timeout=TIMEOUT_S)

    def start_server(self, *command, **environment):
        with (self.working_directory / "servers.log").open("ab") as log:
            server = subprocess.Popen(
                **self._create_popen_arguments(command, environment), stdout=log, stderr=log
            )
        self.stack.callback(server.wait)
        self.stack.callback(server.kill)
        self.servers.append(server)

    def wait_until(self, *command, expected_output=""):
        deadline = time.monotonic() + TIMEOUT_S
        while (result := self.run_command(*command)).returncode or expected_output not in result.stdout:
            are_servers_running = all(server.poll() is None for server in self.servers)
            assert are_servers_running and time.monotonic() < deadline, (
                f"{result}\n{(self.working_directory / 'servers.log').read_text()}"
            )
            time.sleep(0.3)

    def list_listening_addresses(self):
        return {line.split()[3] for line in self.run_command("ss", "-Hltn").stdout.splitlines()}


def run_ip_command(arguments):
    return subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, text=True).stdout


def remove_namespace(namespace):
    """Whatever still runs in the namespace was started by the test."""
    for pid in run_ip_command(f"netns pids {namespace}").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    run_ip_command(f"netns delete {namespace}")


@pytest.fixture
def hosts(tmp_path):
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("network namespaces need root and iproute2")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with ExitStack() as stack:
        pair = [
            Host(
                f"chunkseg-{uuid.uuid4().hex[:8]}",
                f"10.77.0.{index}",
                tmp_path / name,
                dict(environment),
                stack,
            )
            for index, name in enumerate(("head", "node"), 1)
        ]
        for host in pair:
            host.working_directory.mkdir()
            run_ip_command(f"netns add {host.name}")
            stack.callback(remove_namespace, host.name)
        run_ip_command(f"link add wire netns {pair[0].name} type veth peer name wire netns {pair[1].name}")
        for host in pair:
            run_ip_command(f"-n {host.name} address add {host.address}/24 dev wire")
            for link in ("lo", "wire"):
                run_ip_command(f"-n {host.name} link set {link} up")
        yield pair


@pytest.fixture
def deploy_directory():
    return Path(__file__).parents[2] / "deploy"


@pytest.fixture
def segment_arguments(held_out_cohorts, skull_model, tmp_path):
    """The arguments of the command that wrote `skull_results`."""
    return ["segment", held_out_cohorts["skull"], "--model", skull_model, "-o", tmp_path / "out"]


@pytest.fixture
def check_results(skull_results, tmp_path):
    def read_masks(directory):
        return {path.parent.name: path.read_bytes() for path in directory.glob("*/labels.nii.gz")}

    def check_command(command):
        assert command.returncode == 0, command.stderr
        assert read_masks(tmp_path / "out") == read_masks(skull_results) != {}

    return check_command
