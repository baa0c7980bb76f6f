"""A real SLURM on loopback, with its own daemons, key, ports and files. It needs root."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
NODES = ("one", "two")
CONFIG = """
ClusterName=rlrun
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 RealMemory=16000
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 RealMemory=16000
PartitionName=main Nodes=one Default=YES PriorityTier=1
PartitionName=urgent Nodes=one PriorityTier=2
PartitionName=both Nodes=one,two PriorityTier=1
"""


def eventually(condition, deadline_s=240):
    deadline = time.monotonic() + deadline_s
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


class Slurm:
    def __init__(self, home):
        self.home, self.config = home, home / "slurm.conf"

    def __call__(self, *command):
        variables = os.environ | {"SLURM_CONF": str(self.config)}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
        return done.stdout.strip()

    def jobs(self):
        return self("squeue", "--noheader", "--array", "--format=%i").split()

    def fact(self, job, field):
        return self("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={field}:")

    def job_processes(self):
        environments = {
            each.pid: each.info["environ"] or {} for each in psutil.process_iter(["environ"])
        }
        return [
            pid
            for pid, own in environments.items()
            if own.get("SLURM_CONF") == str(self.config) and "SLURM_JOB_ID" in own
        ]

    def drain(self):
        if jobs := self.jobs():
            self("scancel", *jobs)
        eventually(lambda: not self.jobs(), 90)


@contextmanager
def _daemon(slurm, name, *options):
    with (slurm.home / f"{name}.out").open("ab") as output:
        process = subprocess.Popen(
            [shutil.which(name, path=SEARCH_PATH), *options],
            env=os.environ | {"SLURM_CONF": str(slurm.config)},
            stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True,
        )  # fmt: skip
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextmanager
def running_slurm():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        home.chmod(0o755)
        slurm, key = Slurm(home), home / "munge.key"
        key.write_bytes(secrets.token_bytes(128))
        key.chmod(0o400)
        for name in ("state", *(f"spool-{node}" for node in NODES)):
            (home / name).mkdir()
        host = socket.gethostname().partition(".")[0]
        slurm.config.write_text(CONFIG.format(home=home, host=host, ports=_free_ports(3)))
        own_files = (f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "log", "seed"))
        stack.enter_context(
            _daemon(slurm, "munged", "--foreground", f"--socket={home}/munge.socket", *own_files)
        )
        eventually((home / "munge.socket").exists, 20)
        stack.enter_context(_daemon(slurm, "slurmctld", "-D"))
        for node in NODES:
            stack.enter_context(_daemon(slurm, "slurmd", "-D", "-N", node))
        eventually(lambda: set(slurm("sinfo", "--noheader", "--format=%T").split()) == {"idle"}, 60)
        stack.callback(slurm.drain)
        yield slurm
