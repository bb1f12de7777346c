"""The passages that a lens is fitted on."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxfill import files, hub
from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike
from jaxfill.text.lines import read_lines
from jaxfill.text.tables import read_rows
from jaxfill.text.tables.columns import Columns
from jaxfill.text.tables.delimited import has_tabbed_header

logger = logging.getLogger(__name__)

# A fit uses about a thousand passages. With a `limit`, a file of any size is read only that far.
MAX_PASSAGES = 1_000_000
MAX_CORPUS_CHARS = 256 * 2**20

TEXT_COLUMNS = ("text", "texts", "content", "passage", "passages", "prompt", "prompts", "document", "body")

_BUILTIN = Path(__file__).parents[1] / "data" / "corpus.jsonl"

WIKITEXT_REPO = "Salesforce/wikitext"
WIKITEXT_FILES = tuple(f"wikitext-103-raw-v1/train-{shard:05}-of-00002.parquet" for shard in range(2))
WIKITEXT_PASSAGES = 1000
_WIKITEXT_CHUNK_CHARS = 2000
_WIKITEXT_MIN_CHARS = 200

_WRAP_SAMPLE_LINES = 500
_WRAP_WIDTHS = range(40, 121)


def load_corpus(
    source: PathLike = "builtin", *, limit: int | None = None, column: str | None = None
) -> list[str]:
    """Returns the first `limit` passages of `source`, in order, leaving out blank ones.

    Args:
        source: "builtin"; "wikitext", for the passages behind Neuronpedia's published lenses; or a file, which
            may be in a bucket.
            In a table (.json, .jsonl, .csv, .tsv, .parquet) a passage is one row's text. In a .txt file it
            is one line, except in prose that is wrapped at a fixed width with blank lines between its
            paragraphs, where it is one paragraph.
        limit: How many passages at most. By default all, or 1000 of WikiText.
        column: The table's column of text. By default the one named in `TEXT_COLUMNS`, "text" first.
    """
    if limit is not None and not 1 <= limit <= MAX_PASSAGES:
        raise JaxfillError(f"The number of passages must be from 1 to {MAX_PASSAGES:,}, not {limit}.")
    if is_wikitext(source):
        return _collect(passages(source), limit or WIKITEXT_PASSAGES, "WikiText")
    path = files.path(source)
    if limit is None and path.is_file() and path.stat().st_size > MAX_CORPUS_CHARS:
        raise _too_large(str(path))
    return _collect(passages(source, column), limit, str(path))


def is_wikitext(source: PathLike) -> bool:
    return isinstance(source, str) and source.lower() == "wikitext"


def passages(source: PathLike, column: str | None = None) -> Iterator[str]:
    """What `load_corpus` lists, read only as far as it is used."""
    if is_wikitext(source):
        return _wikitext_passages()
    path = _BUILTIN if isinstance(source, str) and source.lower() == "builtin" else files.path(source)
    if path.is_dir():
        raise JaxfillError(f"{source} is a folder. A corpus is one file, such as one of its shards.")
    if not path.is_file():
        raise JaxfillError(f"There is no file {str(source)!r}. A corpus is a file, 'builtin' or 'wikitext'.")
    return (text for text in _file_passages(path, column) if text.strip())


def _collect(texts: Iterable[str], limit: int | None, origin: str) -> list[str]:
    kept: list[str] = []
    chars = 0
    for passage in itertools.islice(texts, limit):
        kept.append(passage)
        chars += len(passage)
        if len(kept) > MAX_PASSAGES or chars > MAX_CORPUS_CHARS:
            raise _too_large(origin)
    if not kept:
        raise JaxfillError(f"{origin} holds no text.")
    return kept


def _too_large(origin: str) -> JaxfillError:
    return JaxfillError(
        f"{origin} is over the limit of {MAX_PASSAGES:,} passages or {MAX_CORPUS_CHARS:,} characters. "
        "Ask for fewer passages, and only those are read."
    )


def _file_passages(path: Path, column: str | None) -> Iterator[str]:
    names = (column,) if column else TEXT_COLUMNS
    if path.suffix.lower() != ".txt" or has_tabbed_header(path, Columns([names])):
        return (row.text(names[0]) for row in read_rows(path, [names]))
    if column:
        raise JaxfillError(f"{path} is plain text, so it has no column {column!r}.")
    return _plain_passages(path)


def _plain_passages(path: Path) -> Iterator[str]:
    rest = (line.strip() for line in read_lines(path))
    sample = list(itertools.islice(itertools.dropwhile(lambda line: not line, rest), _WRAP_SAMPLE_LINES))
    lines = itertools.chain(sample, rest)
    if not _is_wrapped(sample):
        return lines
    logger.info("%s is wrapped prose, so each paragraph is one passage.", path)
    return (" ".join(paragraph) for has_text, paragraph in itertools.groupby(lines, key=bool) if has_text)


def _is_wrapped(lines: Sequence[str]) -> bool:
    """Whether there are paragraphs, and most line breaks inside them fall in mid-sentence at a margin."""
    pairs = list(itertools.pairwise(lines))
    breaks = [(line, following) for line, following in pairs if line and following]
    wraps = sum(
        len(line) in _WRAP_WIDTHS and line[-1] not in ".!?" and following[0].islower()
        for line, following in breaks
    )
    return 2 * wraps > len(breaks) and any(following and not line for line, following in pairs)


def _wikitext_passages() -> Iterator[str]:
    """Joins the rows that are not blank or headings, and cuts the result into equal chunks."""
    pending = ""
    for filename in WIKITEXT_FILES:
        for row in read_rows(hub.download(WIKITEXT_REPO, filename, repo_type="dataset"), ["text"]):
            text = row.text("text").strip()
            if text and not text.startswith("="):
                # Neuronpedia counts a space before the very first row too, which shifts every cut by one.
                pending += f" {text}"
            while len(pending) > _WIKITEXT_CHUNK_CHARS:
                yield pending[:_WIKITEXT_CHUNK_CHARS].strip()
                pending = pending[_WIKITEXT_CHUNK_CHARS:]
    if len(pending.strip()) >= _WIKITEXT_MIN_CHARS:
        yield pending.strip()
