"""A real Slurm of two nodes, in namespaces of its own that have no network but loopback."""

import contextlib
import os
import re
import shutil
import subprocess
import time

import pytest

from tests.support.supervising import job_environment

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter")
_SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# The first node's name must resolve, because job scripts use it as the ranks' meeting place.
_NODES = {"127.0.0.1": 17001, "127.0.0.2": 17002}
# With 127.0.0.1 as its only address, getaddrinfo gives Slurm none.
_SET_UP = "hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo && exec cat"


def require_slurm():
    """Skip the test where Slurm cannot run. CI must not skip it."""
    missing = [name for name in _PROGRAMS if not shutil.which(name, path=_SEARCH_PATH)]
    if missing or os.geteuid():
        give_up = pytest.fail if os.environ.get("DS_GUARD_REQUIRE_SLURM") else pytest.skip
        give_up(f"a real Slurm needs root and {', '.join(_PROGRAMS)}")


def _configuration(home):
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={home}/munge",
        "StateSaveLocation": home,
        "SlurmdSpoolDir": f"{home}/%n",
        "SlurmctldPidFile": f"{home}/slurmctld.pid",
        "SlurmdPidFile": f"{home}/%n.pid",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "ReturnToService": 2,
        "Epilog": f"{home}/epilog",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
    }
    return "\n".join(
        [
            *(f"{name}={value}" for name, value in settings.items()),
            *(
                f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=2"
                for name, port in _NODES.items()
            ),
            "PartitionName=usual Nodes=ALL Default=YES PriorityTier=1",
            "PartitionName=grace Nodes=ALL PriorityTier=1 GraceTime=120",
            "PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=off\n",
        ]
    )


class Slurm:
    def __init__(self, home):
        """`home` must have a short path, since it holds sockets."""
        self._log, self._epilog = home / "log", home / "epilog"
        with contextlib.ExitStack() as self._stack:
            self._boot(home)
            self._stack = self._stack.pop_all()

    def _boot(self, home):
        (home / "slurm.conf").write_text(_configuration(home))
        self._epilog.touch(0o700)
        self.set_epilog_seconds(0)
        (home / "key").write_bytes(os.urandom(256))
        (home / "key").chmod(0o600)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self._start(["unshare", "--net", "--uts", "sh", "-c", _SET_UP], **pipes)
        assert holder.stdout.readline(), "cannot create the namespaces"
        self.enter = ["nsenter", f"--target={holder.pid}", "--net", "--uts"]
        self.variables = [f"SLURM_CONF={home}/slurm.conf"]
        files = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
        self._start_daemon(
            "munged", "-F", "--force", *(f"--{flag}={home / name}" for flag, name in files.items())
        )
        wait_until((home / "munge").exists, 60, self._log)
        self._start_daemon("slurmctld", "-D")
        wait_until(lambda: "UP" in self.run("scontrol", "ping", check=False), 30, self._log)
        for name in _NODES:
            self._start_daemon("slurmd", "-D", "-N", name)
        self.run("srun", "--nodes=2", "true")

    @property
    def prefix(self):
        """The words that make a command run inside."""
        return [*self.enter, "env", *self.variables]

    def _start(self, command, **streams):
        environment = {**os.environ, "PATH": _SEARCH_PATH}
        process = self._stack.enter_context(subprocess.Popen(command, env=environment, **streams))
        self._stack.callback(process.terminate)
        return process

    def _start_daemon(self, *command):
        with self._log.open("ab") as log:
            self._start([*self.prefix, *command], stdout=log, stderr=log)

    def run(self, *command, check=True, **options):
        done = subprocess.run(
            [*self.prefix, *command], capture_output=True, text=True, timeout=120, **options
        )
        assert done.returncode == 0 or not check, done.stderr + self._log.read_text()[-2000:]
        return done.stdout

    def submit(self, directory, script, *flags):
        (directory / "job.sh").write_text(script)
        flags = ["--parsable", "--exclusive", "--output=job.log", "--open-mode=append", *flags]
        return self.run("sbatch", *flags, "job.sh", cwd=directory, env=job_environment()).strip()

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def wait_until_over(self, job):
        """Return the state that the allocation leaves the job in."""
        wait_until(lambda: self.show(job)["JobState"] not in ("RUNNING", "SIGNALING", "COMPLETING"))
        return self.show(job)["JobState"]

    def set_epilog_seconds(self, seconds):
        """Keep each job COMPLETING for this long, as a site's health checks do."""
        self._epilog.write_text(f"#!/bin/sh\n/bin/sleep {seconds}\n")

    def end_time_limit(self, job):
        """Move the limit to now. Slurm looks at it twice a minute."""
        self.run("scontrol", "update", f"job={job}", "EndTime=now+2")

    def preempt(self):
        self.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=none", "--wrap=true")

    def start_again(self, job):
        """Spare a requeued job the two minutes that Slurm would hold it back."""
        wait_until(lambda: not self.run("squeue", "--noheader", "--partition=urgent"))
        time.sleep(3)  # a node refuses a job in the second in which it has ended that job
        self.run("scontrol", "update", f"job={job}", "StartTime=now", "TimeLimit=60")
        wait_until(lambda: self.show(job)["JobState"] != "PENDING")

    def cancel_all(self):
        self.set_epilog_seconds(0)
        self.run("scancel", "--user=root")
        wait_until(lambda: not self.run("squeue", "--noheader"))

    def close(self):
        with self._stack:
            self.cancel_all()


def wait_until(condition, timeout=240, log=None):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, log.read_text()[-4000:] if log else "it never happened"
        time.sleep(0.2)
