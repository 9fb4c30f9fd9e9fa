import socket
import threading

from tracekit.replayer.channel import Channel
from tracekit.replayer.worker import mailbox


def test_a_worker_waits_rather_than_hoard_parts_that_the_driver_does_not_take(monkeypatch):
    monkeypatch.setattr(mailbox, "_MAX_UNSENT_BYTES", 4 << 20)
    ours, theirs = socket.socketpair()
    worker, driver, posted = mailbox.Mailbox(Channel(ours)), Channel(theirs), []

    def post_parts():
        for number in range(12):
            worker.post_part("chunks", memoryview(bytes([number]) * (1 << 20)), [])
            posted.append(number)

    with ours, theirs:
        thread = threading.Thread(target=post_parts, daemon=True)
        thread.start()
        thread.join(0.5)
        assert thread.is_alive()
        assert len(posted) <= 3
        parts = []
        while len(parts) < 12:
            parts += [payload[0] for _, payload in driver.receive()]
        thread.join()
    assert parts == list(range(12))
