"""Two "nodes" on one machine, each a network namespace. It needs root, and `ip` from iproute2."""

import os
import shutil
import subprocess
import sys

from tests.support.running import Running

# docs/guides/nodes.md says why the last is needed.
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "wire",
    "OMP_NUM_THREADS": "1",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


def _ip(*arguments: object) -> str:
    return subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True, text=True).stdout


class TwoNodes:
    ADDRESSES = ("10.77.0.1", "10.77.0.2")

    def __init__(self) -> None:
        self.names = [f"plait-{os.getpid()}-{node}" for node in range(2)]

    @staticmethod
    def can_be_made() -> bool:
        probe = ["unshare", "--net", "ip", "link", "add", "type", "veth"]
        tools = all(map(shutil.which, ("ip", "unshare")))
        return tools and subprocess.run(probe, capture_output=True).returncode == 0

    def __enter__(self) -> "TwoNodes":
        for name in self.names:
            _ip("netns", "add", name)
        _ip(
            "-n", self.names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", self.names[1]
        )
        for name, address in zip(self.names, self.ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                _ip("-n", name, "link", "set", link, "up")
        return self

    def __exit__(self, *_: object) -> None:
        for name in self.names:
            _ip("netns", "delete", name)

    def torchrun(self, node: int, ranks: int, nodes: str, *arguments: object) -> Running:
        """The first node keeps the rendezvous."""
        meeting = (
            f"is_host={int(node == 0)},last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=8"
        )
        options = {
            "nnodes": nodes,
            "nproc-per-node": ranks,
            "max-restarts": 3,
            "local-addr": self.ADDRESSES[node],
            "rdzv-backend": "c10d",
            "rdzv-endpoint": f"{self.ADDRESSES[0]}:29400",
            "rdzv-conf": meeting,
        }
        command = ["ip", "netns", "exec", self.names[node], sys.executable, "-m", "torch.distributed.run"]
        command += [f"--{key}={value}" for key, value in options.items()]
        return Running([*command, "-m", "plait", *arguments], **_ENVIRONMENT)

    def unplug(self, node: int) -> None:
        """Its packets vanish, as when a machine loses power: no peer is told."""
        _ip("-n", self.names[node], "address", "flush", "dev", "wire")

    def bytes_crossed(self) -> int:
        counters = [f"/sys/class/net/wire/statistics/{way}_bytes" for way in ("rx", "tx")]
        return sum(map(int, _ip("netns", "exec", self.names[0], "cat", *counters).split()))
