"""Two machines made of network namespaces, and a Slurm of their own. Nothing listens outside those namespaces."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.launch import jobs
from tests.support import processes

ADDRESSES = ("10.213.0.1", "10.213.0.2")
_SLURM = """
ClusterName=test
SlurmctldHost={host}({addresses[0]})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
SlurmdLogFile={home}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=120
SchedulerParameters=sched_interval=2,batch_sched_delay=0
NodeName=node0 NodeHostname=node0 NodeAddr={addresses[0]} CPUs=1
NodeName=node1 NodeHostname=node1 NodeAddr={addresses[1]} CPUs=1
PartitionName=trn Nodes=ALL Default=YES State=UP
"""


def need(packages, *programs):
    if os.geteuid() != 0 or not all(map(shutil.which, programs)):
        pytest.skip(f"it needs root, and Debian's {packages}")


@contextlib.contextmanager
def two_machines():
    """Gives, for each, the words that run a command there."""
    need("iproute2", "ip")
    names = [f"neuron-hf-{os.getpid()}-{index}" for index in range(2)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True, text=True)

    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this machine makes no network namespaces: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield [["ip", "netns", "exec", name] for name in names]


@contextlib.contextmanager
def slurm():
    """Gives a function that runs a command on the first node."""
    need("slurmctld, slurmd, slurm-client and munge", "slurmctld", "slurmd", "sbatch", "munged")
    with contextlib.ExitStack() as stack:
        machines = stack.enter_context(two_machines())
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for the sockets in it
        home.chmod(0o755)
        log, config = home / "log", home / "slurm.conf"
        config.write_text(_SLURM.format(home=home, addresses=ADDRESSES, host=socket.gethostname().partition(".")[0]))
        # No plugin of this Slurm uses cgroups, but slurmd looks for them, and v2 would ask systemd for one.
        (home / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={home}\n")
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))

        def daemon(machine, *command):
            return stack.enter_context(jobs.started([*machine, *command], log, SLURM_CONF=str(config), HF_TOKEN=""))

        def call(*command):
            environment = processes.environment({"SLURM_CONF": str(config)})
            done = subprocess.run([*machines[0], *command], env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr + log.read_text()
            return done.stdout

        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = daemon(machines[0], "munged", "--foreground", f"--socket={home}/munge.socket", *files)
        jobs.wait_until((home / "munge.socket").exists, log, while_running=munge)
        daemon(machines[0], "slurmctld", "-D")
        nodes = [daemon(machine, "slurmd", "-D", "-N", f"node{index}") for index, machine in enumerate(machines)]
        jobs.wait_until(lambda: call("sinfo", "-h", "-o", "%D %t") == "2 idle\n", log, while_running=nodes[0])

        def empty_the_queue():  # a job's processes are not the daemons' children
            call("scancel", "--partition=trn", "--signal=KILL", "--quiet")
            jobs.wait_until(lambda: not call("squeue", "-h"), log)

        stack.callback(empty_the_queue)
        yield call
