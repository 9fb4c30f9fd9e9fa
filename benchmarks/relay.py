"""The least that a proxy can do: it copies bytes between two sockets, and neither reads nor keeps them.

python benchmarks/relay.py UPSTREAM_PORT PORT
"""

import select
import socket
import sys
from contextlib import suppress


def relay(upstream_port, port):
    listener, epoll, pairs = socket.create_server(("127.0.0.1", port), backlog=4096), select.epoll(), {}
    epoll.register(listener, select.EPOLLIN)
    while True:
        for descriptor, _ in epoll.poll():
            if pair := pairs.get(descriptor):
                with suppress(ConnectionError):
                    if data := pair[0].recv(1 << 16):
                        pair[1].sendall(data)
                        continue
                for end in pair:
                    del pairs[end.fileno()]
                    end.close()
                break  # the rest of this round may name the other end
            caller, server = listener.accept()[0], socket.create_connection(("127.0.0.1", upstream_port))
            for end, other in ((caller, server), (server, caller)):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                pairs[end.fileno()] = end, other
                epoll.register(end, select.EPOLLIN)


if __name__ == "__main__":
    relay(*map(int, sys.argv[1:]))
