"""The entry point of a rank that `launch` started. Its standard output carries messages to the launcher."""

import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil

from plait.core.errors import Failure
from plait.core.garbage_collection import frozen_for_gc
from plait.distributed.failures import explain


def main() -> None:
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle.
    job, launcher, rendezvous = pickle.loads(sys.stdin.buffer.read())
    threading.Thread(target=_exit_with, args=(launcher,), daemon=True).start()

    def send(message: object) -> None:
        try:
            channel.write(pickle.dumps(message))  # In one write, since the watchdog sends too.
            channel.flush()
        except OSError:  # The launcher is gone.
            os._exit(1)

    try:
        with frozen_for_gc():
            pkgutil.resolve_name(job.function)
        job.run(send, rendezvous)
    except Failure as error:
        send(error)
    except Exception as error:
        send(explain(int(os.environ["RANK"]), error))
    else:
        return
    # Stay connected until the launcher ends the run, or peers would report errors of their own.
    _exit_with(launcher)


def _exit_with(launcher: int) -> None:
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(launcher).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    main()
