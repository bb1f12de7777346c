"""The one exception that users are meant to read."""


class JaxfillError(Exception):
    """A fault in the input or the environment. The message names the cause and, if known, the cure.

    The command line prints it without a traceback.
    """


class StorageError(JaxfillError, OSError):
    """A disk or a bucket failed, which says nothing about whether the files on it are sound."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.strerror = message
