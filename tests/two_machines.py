"""Two machines, n1 and n2, that can reach each other and nothing else, and Slurm on them.

Each is a set of Linux namespaces: its own name, address, mounts and processes. A program that runs through
`command`, with `ray_sandbox.environment()`, is on n1, and `connect` makes n2. All of it ends with that program.
"""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from support import wait_for

ADDRESSES = {"n1": "192.0.2.1", "n2": "192.0.2.2"}  # reserved for examples
SLURM = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "sinfo", "scontrol")
_UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
# Ray finds its own address by asking for the route to a public server. This command is told it instead.
_RAY = f"""#!{sys.executable}
import socket
import ray
from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
own = socket.gethostbyname(socket.gethostname())
services.get_node_ip_address = ray.util.get_node_ip_address = lambda address=None: own
main()
"""
_SLURM_CONF = """
ClusterName=test
SlurmctldHost=n1
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
AuthInfo=socket={run}/munge.sock,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=30
ReturnToService=2
StateSaveLocation={run}/state
SlurmdSpoolDir={run}/spool-%n
SlurmctldPidFile={run}/slurmctld.pid
SlurmdPidFile={run}/%n.pid
NodeName=n[1-2] CPUs=32 Gres=gpu:4
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def missing(*programs):
    """Return why this cannot work here, or None."""
    if absent := [name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name)]:
        return f"needs {', '.join(absent)}"
    probe = [*_UNSHARE, "ip", "link", "add", "type", "veth"]
    if os.geteuid() != 0 or subprocess.run(probe, capture_output=True).returncode:
        return "needs root, with the right to make namespaces and virtual links"
    return None


def command(arguments):
    """The shell stays, as the first process, to reap orphans."""
    return [*_UNSHARE, "sh", "-c", '"$@"; exit $?', "sh", *arguments]


class Host:
    def __init__(self, name, prefix=()):
        self.name, self._prefix = name, list(prefix)

    def run(self, line):
        return subprocess.check_output([*self._prefix, "sh", "-ec", line], text=True).strip()

    def start(self, line):
        with open(f"{self.name}-{line.split()[0]}.log", "ab") as log:
            subprocess.Popen([*self._prefix, "sh", "-c", f"exec {line}"], stdout=log, stderr=log)

    def assert_confined(self):
        """Its one route leads to the other machine, and nothing has looked for another."""
        assert [route.split()[:3] for route in self.run("ip route").splitlines()] == [
            ["192.0.2.0/30", "dev", "wire"]
        ]
        assert self.run("ip -6 route") == ""
        names, counts = (line.split() for line in self.run("grep ^Ip: /proc/net/snmp").splitlines())
        assert counts[names.index("OutNoRoutes")] == "0", self.name


def connect(private=()):
    """Return both hosts. n2 has empty folders in place of those in `private`."""
    up = [name for name, stats in psutil.net_if_stats().items() if "up" in stats.flags.split(",")]
    if up or os.getppid() != 1:
        raise RuntimeError("run this program through `command`")
    home, n1 = Path.home(), Host("n1")
    hosts = "".join(
        f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **ADDRESSES}.items()
    )
    for name, text in {
        "hosts": hosts,
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    }.items():
        (home / name).write_text(text)
        n1.run(f"mount --bind {home / name} /etc/{name}")
    # Both see the same /run, which is not this machine's.
    n1.run("mount -t tmpfs none /run; mkdir /run/bin")
    Path("/run/bin/ray").write_text(_RAY)
    Path("/run/bin/ray").chmod(0o755)
    os.environ["PATH"] = os.pathsep.join(["/run/bin", os.path.dirname(sys.executable), os.environ["PATH"]])

    holder = psutil.Popen(command(["sh", "-c", "echo; sleep infinity"]), stdout=subprocess.PIPE)
    holder.stdout.readline()
    [first] = holder.children()
    n2 = Host("n2", ["nsenter", f"--target={first.pid}", "--net", "--uts", "--mount", "--pid"])
    local = os.environ["RAY_TMPDIR"] = os.environ["ISOLATE_STATE_DIR"] = str(home / "local")
    for folder in (local, "/dev/shm", *private):
        n2.run(f"mkdir -p {folder}; mount -t tmpfs none {folder}")
    n2.run(f"echo {{}} > {home}/ray_bootstrap_config.yaml")  # see ray_sandbox
    n1.run(f"ip link add wire type veth peer name wire netns {first.pid}")
    for host in (n1, n2):
        host.run(f"""
            hostname {host.name}
            ip link set lo up
            ip link set wire addrgenmode none
            ip address add {ADDRESSES[host.name]}/30 dev wire
            ip link set wire up
        """)
    assert socket.gethostname() == "n1"
    for host in (n1, n2):
        host.assert_confined()
    return n1, n2


def start_slurm(n1, n2):
    """Each node has 32 cores and 4 GPUs, as far as Slurm knows. A job in partition "high" pre-empts others."""
    run = Path("/run/slurm")
    (run / "state").mkdir(parents=True)
    (run / "slurm.conf").write_text(_SLURM_CONF.format(run=run))
    (run / "gres.conf").write_text(f"AutoDetect=off\nName=gpu File={run}/gpu[0-3]\n")
    for index in range(4):
        (run / f"gpu{index}").symlink_to("/dev/null")
    (run / "key").touch(0o600)
    (run / "key").write_bytes(os.urandom(128))
    os.environ["SLURM_CONF"] = str(run / "slurm.conf")
    files = f"--key-file={run}/key --pid-file={run}/munged.pid --seed-file={run}/seed"
    n1.start(f"munged --foreground --force --socket={run}/munge.sock {files}")
    wait_for((run / "munge.sock").exists, 20)
    n1.start("slurmctld -D -i")
    for host in (n1, n2):
        host.start(f"slurmd -D -N {host.name}")
    wait_for(lambda: n1.run("sinfo -h -p low -o '%D %T' || true") == "2 idle", 40)
