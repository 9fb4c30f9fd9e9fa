"""Runs tcpdump on one port. Its packets come through a pipe, and so never reach the disk."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress

from tracekit.common.errors import TracekitError

_BUFFER_KIB = 128 << 10  # in the kernel: about ten seconds of 30,000 chunks a second
_EXIT_S = 5
# Half of all packets only acknowledge a chunk. The next request or the close says as much, so the kernel drops them.
# They have no SYN, FIN or RST, and their IP length is that of their headers.
_BARE_ACK = (
    "(ip and tcp[13] & 7 == 0 and ip[2:2] == ((ip[0] & 15) << 2) + ((tcp[12] & 240) >> 2))"
    " or (ip6 and ip6[6] == 6 and ip6[53] & 7 == 0 and ip6[4:2] == (ip6[52] & 240) >> 2)"
)
_SEARCH_PATH_EXTRA = ":/usr/sbin:/sbin"  # where it is installed, and users other than root seldom look


def capture_filter(port: int) -> str:
    return f"tcp port {port} and not ({_BARE_ACK})"


def _capture_options(port: int) -> list[str]:
    """Without --immediate-mode, the kernel wakes tcpdump once for many packets, so no packet waits for it."""
    return ["-i", "any", "-s", "0", "-B", str(_BUFFER_KIB), "-U", "-w", "-", capture_filter(port)]


class Tcpdump:
    def __init__(self, port: int) -> None:
        """Returns once it is listening."""
        program = shutil.which("tcpdump", path=os.environ.get("PATH", "") + _SEARCH_PATH_EXTRA)
        if program is None:
            raise TracekitError(
                '--sniff needs tcpdump, which is not installed. Install it, as with "apt install tcpdump".'
                " Or run it on another machine, and pipe its packets to --sniff -."
            )
        # It decodes nothing, and its change to a user of its own fails in many containers.
        stay_root = ["-Z", "root"] if os.geteuid() == 0 else []
        self._process = subprocess.Popen(
            [program, *stay_root, "--time-stamp-precision=nano", *_capture_options(port)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"LC_ALL": "C"},
            process_group=0,  # it outlasts Ctrl-C, to hand over the packets that the kernel still holds
        )
        assert self._process.stdout and self._process.stderr
        self._packets, self._messages = self._process.stdout, self._process.stderr
        said = b""
        for line in self._messages:
            if b"listening on" in line:
                return
            said += line
        self.close()
        raise TracekitError(_why_it_failed(said.decode(errors="replace"), program, port))

    def fileno(self) -> int:
        return self._packets.fileno()

    def close(self) -> str:
        """Ends it, and returns its last words. It can be called again."""
        if self._messages.closed:
            return ""
        with suppress(PermissionError):  # then it ends at its next write
            self._process.send_signal(signal.SIGINT)
        with self._packets, self._messages, suppress(subprocess.TimeoutExpired):
            return self._process.communicate(timeout=_EXIT_S)[1].decode(errors="replace")
        return ""


def dropped_packets(last_words: str) -> int:
    return sum(map(int, re.findall(r"(\d+) packets? dropped", last_words)))


def _why_it_failed(said: str, program: str, port: int) -> str:
    if not re.search("(?i)permission|socket.*not permitted", said):
        return f"tcpdump did not start: {' '.join(said.split())[-300:]}"
    return (
        "tcpdump has no right to capture packets. Give the right to tcpdump alone:\n"
        f"  sudo tcpdump -i any -B {_BUFFER_KIB} -U -w - tcp port {port} | tracekit record --sniff -\n"
        f'or for good, with "sudo setcap cap_net_raw+ep {program}". A container needs the capability NET_RAW.'
    )
