"""Everything that jaxfill downloads. What is already in the cache is used without asking the network."""

import contextlib
import glob
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike, read_json, replacing
from jaxfill.text.display import visible
from jaxfill.text.tokenizer import TOKENIZER_FILES

logger = logging.getLogger(__name__)

MAX_PINNED_BYTES = 256 * 2**20
_TIMEOUT_SECONDS = 30

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (_CONFIG, _WEIGHTS_INDEX, *TOKENIZER_FILES)


class HubUnreachableError(JaxfillError):
    """The network is down or switched off, so a caller may fall back on what is cached."""


def model_folder(name: PathLike, *, weights: bool = True) -> Path:
    """Returns the folder of a model, downloading it if `name` is a hub id or `id@revision`.

    Only the config, the tokenizer and, with `weights`, the safetensors are fetched. A cached model stays
    at the revision that was downloaded; `hf download ID config.json` moves it to the newest.
    """
    path = Path(name).expanduser()
    if str(name) and path.is_dir():
        return path
    if path.is_file():
        raise JaxfillError(f"{name} is a file. Give the model's folder, the one that holds config.json.")
    repo, _, revision = str(name).partition("@")
    if not isinstance(name, str) or not _is_repo_id(repo):
        raise JaxfillError(
            f"There is no folder {str(name)!r}. Give a model's folder or a hub id such as Qwen/Qwen3-1.7B."
        )

    cached = _cached_snapshot(repo, revision or None, weights)
    # Another tool may have cached only some of the optional files, so the first use asks the hub.
    if cached and _was_checked(cached):
        return cached
    try:
        with _explained(str(name), or_folder=True):
            return _download_snapshot(repo, revision or None, weights)
    except JaxfillError as error:
        if cached is None:
            raise
        logger.info("Using the cached copy of %s. %s", name, error)
        return cached


def list_files(repo: str, repo_type: str = "model") -> list[str]:
    """Returns the paths in a hub repository. Offline, it returns those that are cached, if any are."""
    try:
        with _explained(repo):
            return _offered_files(repo, repo_type, None)
    except HubUnreachableError:
        cached = _cached_files(repo, repo_type)
        if not cached:
            raise
        return cached


def download(repo: str, filename: str, repo_type: str = "model") -> Path:
    """Returns the cached copy of one file of a hub repository, downloading it first if need be."""
    import huggingface_hub

    with _explained(f"{repo}/{filename}"):
        cached = huggingface_hub.try_to_load_from_cache(repo, filename, repo_type=repo_type)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repo, filename, repo_type=repo_type))


def download_pinned(url: str, sha256: str) -> Path:
    """Returns a cached copy of `url` whose SHA-256 has just been checked. A damaged copy is replaced."""
    import huggingface_hub
    from huggingface_hub.errors import HTTPError

    sha256 = sha256.lower()
    try:
        path = _assets("pinned", sha256) / Path(url.partition("?")[0]).name
        if path.is_file() and _sha256(path) == sha256:
            return path
        # The hub's client honours proxies and HF_HUB_OFFLINE, and sends no token unless it is told to.
        request = huggingface_hub.get_session().stream(
            "GET", url, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        )
        with request as response, replacing(path) as scratch:
            if response.status_code != 200:
                raise JaxfillError(f"Cannot download {url}: the server answered {response.status_code}.")
            _write_bounded(response.iter_bytes(), scratch, url)
            if (found := _sha256(scratch)) != sha256:
                raise JaxfillError(
                    f"{url} is not the expected file: its SHA-256 is {found}, not {sha256}. "
                    "Check for a proxy or sign-in page that answers in its place."
                )
    except (HTTPError, ConnectionError) as error:
        raise _unreachable(url, error) from error
    except OSError as error:
        raise _cannot_store(url, error) from error
    return path


def _is_repo_id(repo: str) -> bool:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo)
    except HFValidationError:
        return False
    return True


def _offered_files(repo: str, repo_type: str, revision: str | None) -> list[str]:
    from huggingface_hub import HfApi

    # Unlike `list_repo_files`, this takes a timeout, so a firewall that drops packets cannot hang it.
    info: Any = HfApi().repo_info(repo, repo_type=repo_type, revision=revision, timeout=_TIMEOUT_SECONDS)
    return sorted(file.rfilename for file in info.siblings or [])


def _download_snapshot(repo: str, revision: str | None, weights: bool) -> Path:
    import huggingface_hub

    offered = set(_offered_files(repo, "model", revision))
    if _CONFIG not in offered:
        raise JaxfillError(f"{repo} has no config.json, so it is not a model in Hugging Face's format.")
    if weights and not offered & {_WEIGHTS, _WEIGHTS_INDEX}:
        raise JaxfillError(
            f"{repo} has no {_WEIGHTS}. jaxfill reads no other format: load the model in transformers, "
            "call `save_pretrained`, and give that folder."
        )

    def fetch(names: list[str], at: str | None) -> Path:
        patterns = [glob.escape(name) for name in names]
        folder = Path(huggingface_hub.snapshot_download(repo, revision=at, allow_patterns=patterns))
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise JaxfillError(
                f"The download of {repo} lacks {missing[0]!r}. Try again, or another revision."
            )
        return folder

    folder = fetch([name for name in _SMALL_FILES if name in offered], revision)
    with contextlib.suppress(OSError):  # Without the mark, the next call only asks the hub again.
        _check_mark(folder).write_text("\n".join(sorted(offered & set(_SMALL_FILES))))
    if weights:
        fetch(weight_files(folder), folder.name)  # The commit, in case the branch has just moved.
    return folder


def weight_files(folder: Path) -> list[str]:
    """The names of a model folder's safetensors files. An index cannot point outside the folder."""
    index = folder / _WEIGHTS_INDEX
    if not index.is_file():
        return [_WEIGHTS]
    try:
        names = sorted(set(read_json(index)["weight_map"].values()))
    except (KeyError, TypeError, AttributeError) as error:
        raise JaxfillError(f"{index} has no valid 'weight_map'.") from error
    for name in names:
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise JaxfillError(f"{index} names {name!r}, which is not a safetensors file beside it.")
    return names


def weight_index(folder: Path) -> dict[str, str]:
    """The file that holds each tensor. It is empty for a model that is one file."""
    return {} if weight_files(folder) == [_WEIGHTS] else read_json(folder / _WEIGHTS_INDEX)["weight_map"]


def weight_file(name: PathLike, folder: Path, filename: str) -> Path:
    """One of the `weight_files` of `folder = model_folder(name, weights=False)`, downloaded if need be."""
    import huggingface_hub

    if Path(name).expanduser().is_dir() or (folder / filename).is_file():
        return folder / filename
    repo = str(name).partition("@")[0]
    with _explained(f"{repo}/{filename}"):
        return Path(huggingface_hub.hf_hub_download(repo, filename, revision=folder.name))


def _cached_snapshot(repo: str, revision: str | None, weights: bool) -> Path | None:
    """Returns the cached folder if it has the config and any weights that were asked for."""
    import huggingface_hub

    config = huggingface_hub.try_to_load_from_cache(repo, _CONFIG, revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = weight_files(folder) if weights else []
    return folder if all((folder / name).is_file() for name in needed) else None


def _check_mark(snapshot: Path) -> Path:
    """The file that lists which of the small files the hub has at this snapshot's commit."""
    return _assets("snapshots", snapshot.parents[1].name) / snapshot.name


def _was_checked(snapshot: Path) -> bool:
    try:
        names = _check_mark(snapshot).read_text().split()
    except OSError:
        return False
    return bool(names) and all((snapshot / name).is_file() for name in names)


def _cached_files(repo: str, repo_type: str) -> list[str]:
    import huggingface_hub

    try:
        # A pattern that matches nothing asks for the folder without requiring it to be complete.
        folder = Path(
            huggingface_hub.snapshot_download(
                repo, repo_type=repo_type, local_files_only=True, ignore_patterns="*"
            )
        )
    except FileNotFoundError:
        return []
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _assets(kind: str, key: str) -> Path:
    import huggingface_hub

    return huggingface_hub.cached_assets_path("jaxfill", namespace=kind, subfolder=key)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_bounded(chunks: Iterator[bytes], path: Path, url: str) -> None:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            if file.tell() > MAX_PINNED_BYTES:
                raise JaxfillError(f"{url} is larger than the limit of {MAX_PINNED_BYTES:,} bytes.")


@contextlib.contextmanager
def _explained(what: str, *, or_folder: bool = False) -> Iterator[None]:
    """Turns the hub client's exceptions into messages that say what to do."""
    from huggingface_hub import errors

    sign_in = "sign in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise JaxfillError(f"{what} is gated. Accept its terms on huggingface.co, then {sign_in}.") from error
    except errors.RepositoryNotFoundError as error:
        places = "a folder here or " if or_folder else ""
        raise JaxfillError(
            f"{what} is not {places}on the Hugging Face hub. Check the spelling; if it is private, {sign_in}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise JaxfillError(f"{what}: there is no such branch, tag or commit on the hub.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise JaxfillError(f"{what}: the repository has no such file. Check the path.") from error
    except errors.HFValidationError as error:
        raise JaxfillError(f"{what!r} is not a hub name of the form owner/repository.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 429 or status >= 500:
            raise HubUnreachableError(f"The hub answered {status} for {what}. Try again later.") from error
        raise JaxfillError(
            f"The hub refused {what} (HTTP {status}). Check the spelling; if it needs access, {sign_in}."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HTTPError, ConnectionError) as error:
        raise _unreachable(what, error.__cause__ or error) from error
    except OSError as error:
        raise _cannot_store(what, error) from error


def _unreachable(what: str, error: BaseException) -> HubUnreachableError:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return HubUnreachableError(f"{what} is not cached and HF_HUB_OFFLINE is set. Unset it for one run.")
    return HubUnreachableError(
        f"{what} is not cached and cannot be downloaded ({visible(str(error))}). "
        "Check the connection, or copy it from another machine and give its path."
    )


def _cannot_store(what: str, error: OSError) -> JaxfillError:
    return JaxfillError(f"Cannot store {what}: {error}. Set HF_HOME to a writable folder with enough space.")
