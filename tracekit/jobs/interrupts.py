"""Lets a job finish what a Ctrl-C would otherwise spoil."""

import signal
import threading
from contextlib import ExitStack


class Interrupts(ExitStack):
    came = False

    def defer_first(self) -> None:
        """Until the block ends, the first Ctrl-C or SIGTERM is only noted. A second is immediate."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)

    def _note(self, *_: object) -> None:
        if self.came:
            raise KeyboardInterrupt
        self.came = True
