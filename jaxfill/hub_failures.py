"""The hub client's exceptions as messages that say what to do, and its output with no secret in it."""

import contextlib
import errno
import json
import logging
import re
import sys
import warnings
from collections.abc import Iterator

from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.redaction import HIDDEN, redacted
from jaxfill.text.display import visible

_SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN"
_KEPT = "Finished files are kept, so run the same command again"


class HubUnreachableError(JaxfillError):
    """The network is down or switched off, so a caller may fall back on what is cached."""


@contextlib.contextmanager
def explained(what: str, *, or_folder: bool = False, bars: bool = True) -> Iterator[None]:
    """Wraps a use of the hub's client. Its progress bars show only with `bars`, and only on a terminal."""
    from huggingface_hub import errors

    token = _checked_token()
    with _discreet(token), _bars_shown(bars and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        try:
            yield
        except JaxfillError:
            raise
        # The Xet downloader, which is in Rust, raises RuntimeError.
        except (
            OSError,
            RuntimeError,
            errors.HTTPError,
            errors.HFValidationError,
            json.JSONDecodeError,
        ) as error:
            # A traceback would print the cause, which may quote a request.
            raise _explanation(what, error, token, or_folder) from None


def _explanation(what: str, error: BaseException, token: str | None, or_folder: bool) -> JaxfillError:
    from huggingface_hub import constants, errors

    if isinstance(
        error, errors.LocalEntryNotFoundError
    ):  # The client looked in its cache after the real failure.
        error = error.__cause__ or ConnectionError(str(error))
    cause = visible(_redacted(" ".join(str(error).split()), token)) or type(error).__name__
    if isinstance(error, errors.HfHubHTTPError):
        return _refusal(what, error, token is not None, or_folder)
    if isinstance(error, errors.HFValidationError):
        return JaxfillError(f"{what!r} is not a hub name of the form owner/repository.")
    if isinstance(error, json.JSONDecodeError):
        return HubUnreachableError(
            f"The answer about {what} is not the hub's. Check HF_ENDPOINT, and for a proxy or sign-in page."
        )
    if constants.HF_HUB_OFFLINE and isinstance(error, ConnectionError):
        return HubUnreachableError(f"{what} is not cached and HF_HUB_OFFLINE is set. Unset it for one run.")
    on_disk = getattr(error, "errno", None) and not isinstance(error, ConnectionError | TimeoutError)
    if on_disk or files.os_error(Exception(cause)).errno != errno.EIO:
        return no_room(what, cause)
    return HubUnreachableError(
        f"{what} is not cached and cannot be downloaded ({cause}). Check the connection. {_KEPT}; "
        "or copy it from another machine and give its path."
    )


def no_room(what: str, cause: str) -> JaxfillError:
    return JaxfillError(
        f"Cannot store {what}: {cause}. Make room, or set HF_HOME to a writable folder that has it. {_KEPT}."
    )


def _refusal(what: str, error: Exception, signed_in: bool, or_folder: bool) -> JaxfillError:
    from huggingface_hub import errors

    status = error.response.status_code  # type: ignore[attr-defined]
    access = "check that your token is current and may read it (`hf auth whoami`)" if signed_in else _SIGN_IN
    if isinstance(error, errors.GatedRepoError):
        return JaxfillError(f"{what} is gated. Accept its terms on huggingface.co, then {access}.")
    if isinstance(error, errors.RepositoryNotFoundError):
        places = "a folder here or " if or_folder else ""
        return JaxfillError(
            f"{what} is not {places}on the Hugging Face hub. Check the spelling; if it is private, {access}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return JaxfillError(f"{what}: there is no such branch, tag or commit on the hub.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return JaxfillError(f"{what}: the repository has no such file. Check the path.")
    if status in (402, 429):
        higher = "" if signed_in else f" For a higher limit, {_SIGN_IN}."
        return HubUnreachableError(
            f"The hub is limiting downloads (HTTP {status}) and refused {what}. {_KEPT} later.{higher}"
        )
    if status >= 500:
        return HubUnreachableError(f"The hub answered {status} for {what}. {_KEPT} later.")
    return JaxfillError(
        f"The hub refused {what} (HTTP {status}). Check the spelling; if it needs access, {access}."
    )


def _checked_token() -> str | None:
    """An HTTP library quotes in full a header that it cannot send."""
    from huggingface_hub import constants, get_token

    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    if token and not re.fullmatch("[!-~]+", token):
        raise JaxfillError(
            f"Your Hugging Face token holds a space or a character that no token has. Copy it again, and {_SIGN_IN}."
        )
    return token


def _redacted(text: str, token: str | None) -> str:
    """The token may come from the client's own file, which `redacted` does not know."""
    return redacted(text.replace(token, HIDDEN) if token else text)


@contextlib.contextmanager
def _discreet(token: str | None) -> Iterator[None]:
    """The client logs each retry with its URL, and warns of a full disk that we then report."""

    def redact(record: logging.LogRecord) -> bool:
        record.msg, record.args = _redacted(record.getMessage(), token), ()
        return True

    # A handler sees the records of the loggers below it, which a logger's own filter would not.
    handlers = list(logging.getLogger("huggingface_hub").handlers)
    for handler in handlers:
        handler.addFilter(redact)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Not enough free disk space")
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(redact)


@contextlib.contextmanager
def _bars_shown(shown: bool) -> Iterator[None]:
    from huggingface_hub import constants, utils

    # HF_HUB_DISABLE_PROGRESS_BARS, set either way, is the user's choice.
    if shown or constants.HF_HUB_DISABLE_PROGRESS_BARS is not None or utils.are_progress_bars_disabled():
        yield
        return
    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()
