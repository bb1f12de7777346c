"""The one exception that users are meant to read."""


class JaxfillError(Exception):
    """A fault in the input or the environment. The message names the cause and, if known, the cure.

    The command line prints it without a traceback.
    """
