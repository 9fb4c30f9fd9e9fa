import os
import signal
import sys

from tracekit.errors import TracekitError
from tracekit.terminal import forgiving, notice


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout, sys.stderr = forgiving(sys.stdout, BrokenPipeError), forgiving(sys.stderr, OSError)
    try:
        from tracekit.cli import app  # in here, so that a Ctrl-C while it loads is quiet too

        app(prog_name="tracekit")
    except KeyboardInterrupt:
        sys.exit(130)
    except TracekitError as error:
        notice(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        notice(f"error: {error.filename or 'system'}: {os.strerror(error.errno) if error.errno else error}.")
        sys.exit(1)


if __name__ == "__main__":
    main()
