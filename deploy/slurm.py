"""Run a chunkseg command on workers that SLURM provides.

    python deploy/slurm.py --jobs 8 --cores 8 --queue short -- segment cohort.csv --model skull -o results

Connections use TLS with a key that is generated for this run. Jobs that reach their time limit are replaced.
"""

import argparse
import socket
import sys
import time
from pathlib import Path

import dask
from dask_jobqueue import SLURMCluster
from tornado.ioloop import PeriodicCallback

from chunkseg.cli import main as chunkseg

# A worker hands over its data and exits before SLURM ends its job. Both are fractions of the time limit.
LIFETIME_FRACTION = 0.9
LIFETIME_STAGGER_FRACTION = 0.03
JOB_EXPIRY_S = 15  # long enough for a nanny to restart a crashed worker
POLL_INTERVAL_MS = 1000


class JobReplacer:
    """Keeps `job_count` jobs of `cluster` submitted, by replacing each job whose workers have all exited.

    `cluster.adapt` does this only for jobs of one worker, as it looks up a job by its worker's name.
    """

    def __init__(self, cluster: SLURMCluster, job_count: int) -> None:
        self._cluster = cluster
        self._job_count = job_count
        self._last_seen_times: dict[str, float] = {}

    async def replace_expired_jobs(self) -> None:
        now = time.monotonic()
        worker_names = [worker.name for worker in self._cluster.scheduler.workers.values()]
        for job_name in self._cluster.worker_spec:
            if any(name == job_name or name.startswith(f"{job_name}-") for name in worker_names):
                self._last_seen_times[job_name] = now
        for job_name, last_seen_time in list(self._last_seen_times.items()):
            if now - last_seen_time > JOB_EXPIRY_S:
                del self._last_seen_times[job_name]
                await self._cluster.scale_down([job_name])
                self._cluster.scale(jobs=self._job_count)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=4, help="number of jobs to keep running (default: 4)")
    parser.add_argument("--cores", type=int, default=4, help="single-core workers per job (default: 4)")
    parser.add_argument("--gb", type=float, default=2, help="memory per worker in GB (default: 2)")
    parser.add_argument("--minutes", type=int, default=240, help="time limit of a job (default: 240)")
    parser.add_argument("--queue", help="SLURM partition")
    parser.add_argument("--account", help="SLURM account")
    parser.add_argument("--host", default=socket.gethostname(), help="this host's address for the nodes")
    parser.add_argument("--logs", type=Path, default="chunkseg-slurm", help="directory that the nodes share")
    parser.add_argument("command", nargs="+", help="after --, a chunkseg command")
    return parser.parse_args()


def create_cluster(options: argparse.Namespace) -> SLURMCluster:
    time_limit_s = 60 * options.minutes
    return SLURMCluster(
        job_name="chunkseg",
        queue=options.queue,
        account=options.account,
        cores=options.cores,
        processes=options.cores,
        memory=f"{options.gb * options.cores}GB",
        walltime=str(options.minutes),
        log_directory=str(options.logs.absolute()),
        shared_temp_directory=str(options.logs.absolute()),  # for the key
        security=True,
        protocol="tls://",
        scheduler_options={"host": options.host, "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=[
            f"--lifetime {LIFETIME_FRACTION * time_limit_s:.0f}s",
            f"--lifetime-stagger {LIFETIME_STAGGER_FRACTION * time_limit_s:.0f}s",
            "--no-dashboard --dashboard-address 127.0.0.1:0",
        ],
    )


def main() -> int:
    options = parse_arguments()
    options.logs.mkdir(mode=0o700, parents=True, exist_ok=True)
    with create_cluster(options) as cluster:
        cluster.scale(jobs=options.jobs)
        poller = PeriodicCallback(JobReplacer(cluster, options.jobs).replace_expired_jobs, POLL_INTERVAL_MS)
        cluster.periodic_callbacks["replace-jobs"] = poller  # the cluster stops it on closing
        cluster.loop.add_callback(poller.start)
        settings = {
            "distributed.comm.tls.ca-file": cluster.security.tls_ca_file,
            "distributed.comm.tls.client.cert": cluster.security.tls_client_cert,
            "distributed.comm.tls.client.key": cluster.security.tls_client_key,
            "chunkseg.worker-timeout": "7 days",  # jobs may wait long in the queue
        }
        with dask.config.set(settings):
            return chunkseg([*options.command, "--scheduler", cluster.scheduler_address])


if __name__ == "__main__":
    sys.exit(main())
