"""Expected failures. Each message names the file, the row or option, and the mend."""


class TracekitError(Exception):
    """The job could not be done."""

    exit_status = 1


class InputError(TracekitError):
    """A file or an option is wrong."""

    exit_status = 2


def require_utf8(text: object, what: object) -> None:
    """A shell can pass any bytes, which neither JSON nor the Parquet libraries take."""
    try:
        str(text).encode()
    except UnicodeEncodeError:
        raise InputError(f"{what} has bytes that are not UTF-8. Write it without them.") from None
