import gc
import os
import signal
import sys
import threading
from typing import Any

from tracekit.common.errors import TracekitError
from tracekit.common.terminal import forgiving, notice


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = _interrupt_again
    sys.stdout, sys.stderr = forgiving(sys.stdout, BrokenPipeError), forgiving(sys.stderr, OSError)
    try:
        from tracekit.cli import app  # in here, so that a Ctrl-C while it loads is quiet too

        app(prog_name="tracekit")
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or _hides_interrupt(error):
            sys.exit(130)
        if isinstance(error, TracekitError):
            notice(f"error: {error}")
            sys.exit(error.exit_status)
        if isinstance(error, OSError):
            notice(f"error: {error.filename or 'system'}: {os.strerror(error.errno) if error.errno else error}.")
            sys.exit(1)
        raise
    finally:
        gc.freeze()  # or Python spends a tenth of a second on collecting what the exit frees anyway


def _hides_interrupt(error: BaseException | None) -> bool:
    """polars panics at a Ctrl-C in any Python code that it calls, and a reader takes that for a damaged file."""
    is_panic = type(error).__name__ == "PanicException" and "KeyboardInterrupt" in str(error)
    return is_panic or (error is not None and _hides_interrupt(error.__context__))


def _interrupt_again(unraisable: Any) -> None:
    """Python drops a Ctrl-C that comes while an object is being finalized."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(unraisable)


if __name__ == "__main__":
    main()
