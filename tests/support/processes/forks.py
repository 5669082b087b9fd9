"""Starts `python -m MODULE` as a fork of a server that has imported torch, which saves seconds a process.

A fork shares the server's hash seed and runs no exit handlers, so some tests ask for `fresh` processes.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir, contextmanager
from functools import cache
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from types import SimpleNamespace
from unittest import mock

from tests.support.checkout import ROOT

ENVIRONMENT = dict(os.environ)
# A fork would not notice a change in the variables that begin like this.
_READ_AT_IMPORT = ("PYTHON", "HF_", "FSSPEC_", "CUDA_", "DASK_")
_is_fork = False


def popen(command, *, env, fresh=False, **streams):
    """Like `subprocess.Popen`, for `python -m`. Streams are files; stdin and stdout may also be `PIPE`."""
    command = list(map(str, command))
    if fresh or not _can_fork(env):
        return subprocess.Popen(command, env=env, **streams)
    return _Fork(command, env, **streams)


def run(commands, *, timeout, fresh=False):
    """Runs pairs of a command and its environment side by side, until all have ended or one has failed.

    The result has the first failure's status, and everything that they printed.
    """
    with ExitStack() as stack:
        stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("a+")) for _ in range(2))
        processes, deadline = [], time.monotonic() + timeout
        for command, env in commands:
            processes.append(popen(command, env=env, fresh=fresh, stdout=stdout, stderr=stderr))
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        while None in (statuses := [each.poll() for each in processes]) and not any(statuses):
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(command, timeout)
            time.sleep(0.01)
        stdout.seek(0)
        stderr.seek(0)
        status = next(filter(None, statuses), 0)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


@contextmanager
def forking_ranks():
    """Makes plait's launcher start its ranks through `popen`."""
    with mock.patch("plait.launch.launcher.subprocess", SimpleNamespace(Popen=popen, PIPE=subprocess.PIPE)):
        yield


def _can_fork(env):
    import torch

    def read_at_import(variables):
        return {name: value for name, value in variables.items() if name.startswith(_READ_AT_IMPORT)}

    # A fork cannot use CUDA once its parent has asked for it.
    if sys.platform != "linux" or torch.cuda.is_available():
        return False
    return read_at_import(env) == read_at_import(ENVIRONMENT)


@cache
def _server():
    forkserver.set_forkserver_preload(["tests.support.processes.preloaded"])
    # The test that happens to start it may have changed both.
    with mock.patch.dict(os.environ, ENVIRONMENT, clear=True), chdir(ROOT):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


class _Fork:
    """The part of `subprocess.Popen` that plait's launcher and the tests use."""

    def __init__(self, command, env, stdin=None, stdout=None, stderr=None):
        self.args, self.stdin, self.stdout = command, None, None
        # A connection is how multiprocessing hands a file descriptor to a process.
        theirs, ours = {}, []
        for number, stream in enumerate((stdin, stdout, stderr)):
            if stream != subprocess.PIPE:
                theirs[number] = Connection(os.dup(number if stream is None else stream.fileno()))
                continue
            reading, writing = os.pipe()
            if number == 0:
                theirs[number], self.stdin = Connection(reading), os.fdopen(writing, "wb")
                ours.append(writing)
            else:
                theirs[number], self.stdout = Connection(writing), os.fdopen(reading, "rb")
                ours.append(reading)
        # A fork has the imports too, so it forks its ranks itself. They then inherit its ends of the pipes.
        context, inherited = (multiprocessing.get_context("fork"), ours) if _is_fork else (_server(), [])
        arguments = command[command.index("-m") + 1 :]
        self._process = context.Process(target=_run_module, args=(arguments, dict(env), theirs, inherited))
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate
        for connection in theirs.values():
            connection.close()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.returncode is None:
            if timeout is not None and time.monotonic() > began + timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode


def _run_module(arguments, env, streams, inherited):
    import numpy as np
    import torch

    global _is_fork
    _is_fork = True
    for number, connection in streams.items():
        os.dup2(connection.fileno(), number)
        connection.close()
    for descriptor in inherited:
        os.close(descriptor)
    sys.stdin, sys.argv, tempfile.tempdir = os.fdopen(0, closefd=False), arguments, None
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Ranks that shared a random state would agree by accident.
    np.random.seed()
    torch.default_generator.seed()
    with forking_ranks():
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
