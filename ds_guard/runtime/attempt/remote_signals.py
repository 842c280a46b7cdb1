"""Takes signals from the run directory, for a rank that the supervisor cannot signal."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time

from ds_guard.liveness.plan import Plan, signal_file

# By name, because the numbers differ between architectures.
_WARNINGS = {"SIGUSR1": signal.SIGUSR1, "SIGUSR2": signal.SIGUSR2}
_ENDINGS = {"SIGTERM": signal.SIGTERM, "SIGKILL": signal.SIGKILL}


def listen_for_signals(plan: Plan) -> None:
    threading.Thread(target=_listen, args=(plan,), name="ds_guard-signals", daemon=True).start()


def _listen(plan: Plan) -> None:
    path = signal_file(plan.heartbeat_dir, socket.gethostname(), os.getpid())
    # NFS remembers for a minute that a file is missing, but looks afresh at one that exists.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    taken = 0
    while True:
        time.sleep(plan.pulse_seconds)
        with contextlib.suppress(OSError, ValueError):
            for name in path.read_text(encoding="ascii").split("\n")[taken:-1]:
                taken += 1
                if name in _ENDINGS:
                    os.kill(os.getpid(), _ENDINGS[name])
                # A rank without a handler would die of a warning.
                elif name in _WARNINGS and callable(signal.getsignal(_WARNINGS[name])):
                    os.kill(os.getpid(), _WARNINGS[name])
