"""Two network namespaces, a server's and a client's, joined by a veth pair at an MTU of 1,500, with no route out."""

import os
import subprocess
from contextlib import contextmanager

# tcpdump cannot run as the root of a user namespace, where it fails to set its groups.
AS_SERVER = ["unshare", "--net", *(["--map-current-user", "--keep-caps"] if os.geteuid() else [])]
"""The words that run a command in a new namespace, from which it can call `client_namespace`."""

CLIENT_ADDRESS = "10.19.0.1"
# The servers listen on 127.0.0.1, so that address is routed over the pair. Without offload, no packet passes the MTU.
_BOTH_ENDS = "ip link set {0} mtu 1500 gso_max_segs 1 up; echo 1 > /proc/sys/net/ipv4/conf/{0}/route_localnet"
_SERVER_END = f"ip link set lo up; {_BOTH_ENDS.format('server')}; ip address add 10.19.0.2/24 dev server"
_CLIENT_END = (
    f"ip link set lo up; ip address flush dev lo; {_BOTH_ENDS.format('client')};"
    f" ip address add {CLIENT_ADDRESS}/24 dev client; ip route add 127.0.0.1 via 10.19.0.2"
)


@contextmanager
def client_namespace():
    """Yields the words that run a command in it."""
    holder_command = ["unshare", "--net", "sh", "-c", "echo; exec sleep 3600"]
    with subprocess.Popen(holder_command, stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
            pair = f"ip link add name server type veth peer name client netns {holder.pid}"
            subprocess.run(["sh", "-ec", f"{pair}; {_SERVER_END}"], check=True)
            subprocess.run([*inside, "sh", "-ec", _CLIENT_END], check=True)
            yield inside
        finally:
            holder.kill()
