"""A real one-node Slurm on loopback, in a scratch folder. It needs Debian's slurm-wlm and munge.

    eval "$(python scripts/local_slurm.py start /tmp/slurm)"
    calsweep run 'runs/*.parquet' -o results cluster=slurm
    python scripts/local_slurm.py stop /tmp/slurm

The node claims 16 cores, 64 GB and two stand-in GPUs. Jobs in the partition `urgent` preempt those
in `main`. There is no accounting, so sacct does not work.
"""

import argparse
import contextlib
import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

_DAEMONS = ("munged", "slurmctld", "slurmd")
_SEARCH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
_CONFIG = """\
ClusterName=scratch
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
# Or a requeued job would wait two minutes.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.own-pid
SlurmdPidFile={folder}/slurmd.own-pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
ReturnToService=2
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=65536 Gres=gpu:2
PartitionName=main Nodes={host} Default=YES PriorityTier=1 State=UP
PartitionName=urgent Nodes={host} PriorityTier=2 State=UP
"""


def obstacle() -> str | None:
    """Why it cannot run here, if it cannot."""
    if not all(shutil.which(name, path=_SEARCH) for name in (*_DAEMONS, "sbatch")):
        return "needs Slurm: Debian's slurm-wlm and munge"
    # Slurm listens on whatever the host's name resolves to.
    with contextlib.suppress(OSError):
        if socket.gethostbyname(socket.gethostname()).startswith("127."):
            return None
    return "needs a host name that resolves to loopback, for Slurm to listen there alone"


def start(folder: Path) -> dict[str, str]:
    """Gives the environment variables that lead Slurm's commands to it."""
    if reason := obstacle():
        sys.exit(f"This {reason}.")
    folder = folder.absolute()
    for name in "state", "spool":
        (folder / name).mkdir(parents=True)
    (key := folder / "munge.key").touch(0o600)
    key.write_bytes(os.urandom(128))
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        ports = {"controller_port": one.getsockname()[1], "node_port": two.getsockname()[1]}
    host = socket.gethostname().partition(".")[0]
    config = _CONFIG.format(host=host, user=getpass.getuser(), folder=folder, **ports)
    (folder / "slurm.conf").write_text(config)
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    settings = {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(daemon: str, *options: str) -> None:
        with open(folder / f"{daemon}.log", "wb") as log:
            pid = os.posix_spawn(
                shutil.which(daemon, path=_SEARCH) or daemon,
                [daemon, *options],
                os.environ | settings,
                file_actions=[(os.POSIX_SPAWN_DUP2, log.fileno(), stream) for stream in (1, 2)],
                setsid=True,
            )
        (folder / f"{daemon}.pid").write_text(str(pid))

    files = {"socket": "socket", "key-file": "key", "pid-file": "own-pid", "seed-file": "seed"}
    munge = [f"--{option}={folder}/munge.{ending}" for option, ending in files.items()]
    try:
        run("munged", "--foreground", "--force", "--origin=127.0.0.1", *munge)
        _wait_for((folder / "munge.socket").exists, f"munged did not start: see {folder}")
        run("slurmctld", "-D")
        run("slurmd", "-D")
        _wait_for(lambda: "idle" in _ask(folder, "sinfo"), f"Slurm did not start: see {folder}")
    except BaseException:
        _end_daemons(folder)
        raise
    return settings


def stop(folder: Path) -> None:
    """Cancel its jobs, and end the processes that `start` began."""
    try:
        _ask(folder, "scancel", f"--user={getpass.getuser()}")
        _wait_for(lambda: not _ask(folder, "squeue", "--noheader"), "Some jobs did not end.")
    finally:
        _end_daemons(folder)


def _end_daemons(folder: Path) -> None:
    for daemon in reversed(_DAEMONS):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            pid = int((folder / f"{daemon}.pid").read_text())
            if _is_ours(pid, folder):
                os.kill(pid, signal.SIGTERM)
                _wait_for(lambda pid=pid: not _is_ours(pid, folder), f"{daemon} did not end.")
            (folder / f"{daemon}.pid").unlink()


def _is_ours(pid: int, folder: Path) -> bool:
    """A pid may have passed to another process. Ours write to logs in the folder."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/fd/2").readlink().parent == folder.resolve()
    return False


def _ask(folder: Path, *command: str) -> str:
    environment = os.environ | {"SLURM_CONF": str(folder.absolute() / "slurm.conf")}
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout


def _wait_for(holds: Callable[[], bool], otherwise: str) -> None:
    deadline = time.monotonic() + 60
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(otherwise)
        time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    if options.action == "stop":
        stop(options.folder)
    else:
        for name, value in start(options.folder).items():
            print(f"export {name}={shlex.quote(value)}")


if __name__ == "__main__":
    main()
