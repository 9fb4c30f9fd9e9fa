"""Expected failures. Each message names the file, the row or option, and the mend."""


class TracekitError(Exception):
    """The job could not be done."""

    exit_status = 1


class InputError(TracekitError):
    """A file or an option is wrong."""

    exit_status = 2
