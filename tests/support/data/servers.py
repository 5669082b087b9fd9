"""A real Dask cluster and a real S3 server, on loopback."""

import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from tests.support.ranks import ENVIRONMENT

RCLONE = shutil.which("rclone")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found


class Processes:
    def __init__(self):
        self.started = []

    def start(self, *command, **options):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.started.append(subprocess.Popen(list(map(str, command)), **quiet | options))
        return self.started[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
            process.wait()


class DaskCluster(Processes):
    def __init__(self, folder, *, tls=False):
        super().__init__()
        self.folder, self.settings = Path(folder), tls_settings(Path(folder)) if tls else {}
        self.protocol = "tls" if tls else "tcp"

    def __enter__(self):
        file = self.folder / "scheduler.json"
        self.scheduler = self._dask(
            *("scheduler", "--port", 0, "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file)
        )

        def address():
            with suppress(OSError, ValueError):
                return json.loads(file.read_text())["address"]

        self.address = wait_until(address)
        return self

    def add_worker(self, host="127.0.0.1", **environment):
        options = "--no-nanny", "--nthreads", 1, "--dashboard-address", f"{host}:0", "--memory-limit", 0
        return self._dask("worker", self.address, *options, host=host, **environment)

    def tasks_run(self):
        from distributed import Client

        with Client(self.address) as client:
            return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)

    def _dask(self, *arguments, host="127.0.0.1", **environment):
        return self.start(
            *(sys.executable, "-m", "dask", *arguments),
            *("--host", host, "--protocol", self.protocol, "--no-dashboard"),
            env=os.environ | ENVIRONMENT | self.settings | environment,
        )


def tls_settings(folder):
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")
    prefix = "DASK_DISTRIBUTED__COMM__"
    return {
        f"{prefix}REQUIRE_ENCRYPTION": "True",
        f"{prefix}TLS__CA_FILE": str(folder / "ca.pem"),
        **{
            f"{prefix}TLS__{role}__CERT": str(folder / "own.pem")
            for role in ("SCHEDULER", "WORKER", "CLIENT")
        },
    }


@contextmanager
def closed_port():
    """Ours, but not listening."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class S3Server(Processes):
    """Serves each subfolder as a bucket, through a relay that counts the bytes."""

    def __init__(self, folder, listings_kept="0s"):
        super().__init__()
        self.listings_kept = listings_kept
        self.folder, self.sent, self._lock = folder, 0, threading.Lock()
        with closed_port() as self.port:
            pass

    def __enter__(self):
        self.relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), lambda client, *_: self._relay(client))
        self.relay.daemon_threads = True
        threading.Thread(target=self.relay.serve_forever, daemon=True).start()
        self.settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.relay.server_address[1]}",
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.serve()
        return self

    def __exit__(self, *_):
        self.relay.shutdown()
        self.relay.server_close()
        super().__exit__()

    def serve(self):
        self.start(
            *(RCLONE, "serve", "s3", self.folder, "--addr", f"127.0.0.1:{self.port}", "--config", ""),
            *("--auth-key", "key,secret", "--dir-cache-time", self.listings_kept),
            env={},
        )

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(listens)

    def stop(self):
        self.started[-1].kill()
        self.started[-1].wait()

    @contextmanager
    def in_use(self):
        """By this process."""
        from s3fs import S3FileSystem

        S3FileSystem.clear_instance_cache()
        with mock.patch.dict(os.environ, self.settings):
            yield self

    def _relay(self, client):
        def carry(source, sink):
            with suppress(OSError):
                while chunk := source.recv(1 << 16):
                    with self._lock:
                        self.sent += len(chunk) * (sink is client)
                    sink.sendall(chunk)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as server:
            threading.Thread(target=carry, args=(client, server), daemon=True).start()
            carry(server, client)
