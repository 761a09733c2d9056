import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.servers

CHUNKSEG = (sys.executable, "-m", "chunkseg")
TLS_CLIENT_SCRIPT = """
import socket, ssl, sys
context = ssl.create_default_context(cafile=sys.argv[2])
context.check_hostname = False
if sys.argv[3:]:
    context.load_cert_chain(*sys.argv[3:])
with context.wrap_socket(socket.create_connection(sys.argv[1].split(":"), 60)) as connection:
    sys.exit(not connection.recv(1))  # Dask sends its handshake on an accepted connection
"""
# Runs slurm.py, but lets the workers of the first job expire before the command starts.
SLURM_SCRIPT_WITH_SHORT_FIRST_JOB = """
import sys, time
from distributed import Client

sys.path.insert(0, sys.argv.pop(1))
import slurm

def create_cluster(options, create_cluster=slurm.create_cluster):
    cluster = create_cluster(options)
    job_options = cluster.new_spec["options"]
    arguments = [*job_options["worker_extra_args"], "--lifetime 8s --lifetime-stagger 1s"]
    first_options = job_options | {"worker_extra_args": arguments}
    cluster.worker_spec["first"] = cluster.new_spec | {"options": first_options}
    return cluster

def run_after_expiry(arguments, run=slurm.chunkseg):
    with Client(arguments[-1], set_as_default=False) as client:
        client.wait_for_workers(1)
        while any("first" in worker["name"] for worker in client.scheduler_info()["workers"].values()):
            time.sleep(0.2)
        client.wait_for_workers(2)
    return run(arguments)

slurm.JOB_EXPIRY_S, slurm.create_cluster, slurm.chunkseg = 3, create_cluster, run_after_expiry
sys.exit(slurm.main())
"""


def test_tls_cluster_segments_and_accepts_only_its_key(
    hosts, deploy_directory, segment_arguments, check_results, skull_model, held_out_cohorts, tmp_path
):
    head, node = hosts
    script, keys, other_keys = deploy_directory / "cluster.sh", tmp_path / "keys", tmp_path / "other-keys"
    for host, key_directory in ((head, keys), (node, other_keys)):
        assert host.run_command(script, "keys", CHUNKSEG_KEYS=key_directory).returncode == 0
        host.environment["CHUNKSEG_KEYS"] = str(keys)
    assert "already" in head.run_command(script, "keys").stderr
    head.start_server(script, "scheduler", head.address)
    # The node has a disk of its own where the head has its working directory.
    private_mount_prefix = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        head.working_directory,
    )
    node.start_server(*private_mount_prefix, script, "worker", head.address)
    head.wait_until("ss", "-Hltn", expected_output=":8786")

    def run_client(*arguments):
        return head.run_command(
            script, "client", *CHUNKSEG, *arguments, "--scheduler", f"tls://{head.address}:8786"
        )

    check_results(run_client(*segment_arguments, "--workspace", tmp_path / "shared"))
    assert head.list_listening_addresses() == {f"{head.address}:8786", "127.0.0.1:8787"}
    ports = {
        address.split(":")[-1] for address in node.list_listening_addresses() if "127.0.0.1" not in address
    }
    assert len(ports) == 2  # the worker's and its nanny's

    def is_accepted(address, key_directory):
        certificate_and_key = (key_directory / "tls.crt", key_directory / "tls.key") if key_directory else ()
        return (
            head.run_command(
                sys.executable, "-c", TLS_CLIENT_SCRIPT, address, keys / "tls.crt", *certificate_and_key
            ).returncode
            == 0
        )

    for address in (f"{head.address}:8786", *(f"{node.address}:{port}" for port in ports)):
        assert [is_accepted(address, key_directory) for key_directory in (keys, other_keys, None)] == [
            True,
            False,
            False,
        ]

    scan = held_out_cohorts["skull"].parent / "head-4" / "t1c.nii.gz"
    single_subject = ("segment", "--model", skull_model, "-o", "one", "--t1")
    refused = run_client(*single_subject, scan, "--workspace", "private")
    assert (refused.returncode, "A worker cannot see the workspace" in refused.stderr) == (2, True)
    failed = run_client(
        *single_subject, shutil.copy(scan, head.working_directory), "--workspace", tmp_path / "shared"
    )
    assert (failed.returncode, "a worker cannot see it" in failed.stderr) == (1, True)


def test_s3_workspace_stores_and_cleans(hosts, segment_arguments, check_results):
    pytest.importorskip("s3fs")
    weed = shutil.which("weed") or pytest.skip("SeaweedFS is not installed")
    host, _ = hosts
    host.environment = {
        name: value for name, value in host.environment.items() if not name.startswith("AWS_")
    } | {
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    options = (
        "-s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.volumeSizeLimitMB=64 -master.telemetry=false"
    )
    host.start_server(weed, "server", *options.split())
    host.wait_until("ss", "-Hltn", expected_output=":8333")

    def call_s3(call):
        return host.run_command(sys.executable, "-c", f"import s3fs; s3 = s3fs.S3FileSystem(); print({call})")

    assert call_s3("s3.mkdir('study')").returncode == 0
    # The AWS console creates a directory as this marker object.
    assert call_s3("s3.call_s3('put_object', Bucket='study', Key='workspace/', Body=b'')").returncode == 0
    workspace = ("--workspace", "s3://study/workspace")
    refused = host.run_command(*CHUNKSEG, *segment_arguments, *workspace, AWS_SECRET_ACCESS_KEY="wrong")
    assert (refused.returncode, "cannot be used" in refused.stderr) == (2, True)
    check_results(host.run_command(*CHUNKSEG, *segment_arguments, *workspace, "--workers", 1))
    assert "Freed 0" not in host.run_command(*CHUNKSEG, "clean", *workspace).stdout
    remaining_files = call_s3("[name for name in s3.find('study') if not name.endswith('/')]").stdout
    assert remaining_files.strip() == "['study/workspace/chunkseg-workspace.json']"


def test_slurm_replaces_expired_multi_core_job(hosts, deploy_directory, segment_arguments, check_results):
    pytest.importorskip("dask_jobqueue")
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("SLURM is not installed")
    host, _ = hosts
    directory, name = host.working_directory, subprocess.check_output(["hostname", "-s"], text=True).strip()
    (directory / "slurm.conf").write_text(
        f"""
        ClusterName=test
        SlurmctldHost={name}(127.0.0.1)
        SlurmUser=root
        AuthInfo=socket={directory}/munge
        StateSaveLocation={directory}
        SlurmdSpoolDir={directory}
        SlurmctldPidFile={directory}/slurmctld.pid
        SlurmdPidFile={directory}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        MpiDefault=none
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0
        NodeName={name} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
        PartitionName=all Nodes=ALL Default=YES
        """
    )
    (directory / "cgroup.conf").write_text(
        "CgroupPlugin=cgroup/v1\n"
    )  # unused, but v2 would look for systemd
    host.environment["SLURM_CONF"] = str(directory / "slurm.conf")
    assert host.run_command("mungekey", "--keyfile", directory / "munge.key").returncode == 0
    files = (f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed"))
    host.start_server("munged", "--foreground", "--force", f"--socket={directory}/munge", *files)
    host.wait_until("test", "-S", directory / "munge")
    host.start_server("slurmctld", "-D")
    host.start_server("slurmd", "-D")
    host.wait_until("sinfo", expected_output="idle")

    jobs = ("--jobs", 1, "--cores", 2, "--host", "127.0.0.1")
    check_results(
        host.run_command(
            sys.executable,
            "-c",
            SLURM_SCRIPT_WITH_SHORT_FIRST_JOB,
            deploy_directory,
            *jobs,
            "--",
            *segment_arguments,
            "--workspace",
            "workspace",
        )
    )
    logs = list(directory.glob("chunkseg-slurm/*.err"))
    assert [" ".join(log.read_text().split()).count("Registered to: tls://") for log in logs] == [2, 2]
    host.wait_until("sh", "-c", 'test -z "$(squeue --noheader)"')
    assert {path.suffix for path in logs[0].parent.iterdir()} == {".err", ".out"}  # the key is deleted
