"""Stand-ins for pdsh, ssh and mpirun, which run every node's command on this machine.

Each starts its command with a cleared environment and only what the real program would send along.
"""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

PROGRAMS = ("pdsh", "ssh", "mpirun", "ompi_info")
# What a login on the other node would set.
LOGIN = ("PATH", "HOME", "OMP_NUM_THREADS", "DS_ACCELERATOR", "DS_GUARD_TEST_DIRECTORY", "PYTHONPATH")


def install(directory):
    """Returns the variables that put the stand-ins first on the path."""
    (directory / "bin").mkdir()
    for name in PROGRAMS:
        path = directory / "bin" / name
        path.write_text(f"#!{sys.executable}\nfrom tests.support import cluster\ncluster.main({name!r})\n")
        path.chmod(0o755)
    search_path = [directory / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    return {"PATH": os.pathsep.join(map(str, search_path)), "HOME": str(directory)}


def pdsh(words):
    hosts, command = words[words.index("-w") + 1].split(","), " ".join(words[words.index("-w") + 2 :])
    if command.startswith("pkill"):  # on one machine, its pattern would match other tests' launchers
        return []
    return [
        (f"{host}: ", ["bash", "-c", command.replace("%n", str(number))], {})
        for number, host in enumerate(hosts)
    ]


def mpirun(words):
    """One rank, with Open MPI's -x NAME=VALUE, MPICH's -genv NAME=VALUE or Intel's -genv NAME VALUE."""
    start = words.index(sys.executable)
    sent = {"PMI_RANK": "0", "MPI_LOCALRANKID": "0"}
    for index, word in enumerate(words[:start]):
        if word in ("-x", "-genv", "-env"):
            name, equals, value = words[index + 1].partition("=")
            sent[name] = value if equals else words[index + 2]
    return [("", words[start:], sent)]


def relay(label, source, target):
    for line in source:
        os.write(target, label.encode() + line)


def main(program):
    if program == "ssh":  # DeepSpeed only asks it for the first node's name
        sys.exit(print(socket.gethostname()))
    login = {name: os.environ[name] for name in LOGIN}
    processes = []
    for label, command, sent in globals()[program](sys.argv[1:]):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(process := subprocess.Popen(command, env={**login, **sent}, **pipes))
        for target, source in enumerate((process.stdout, process.stderr), 1):
            threading.Thread(target=relay, args=(label, source, target)).start()
    codes = [process.wait() for process in processes]
    sys.exit(max((128 - code if code < 0 else code for code in codes), default=0))
