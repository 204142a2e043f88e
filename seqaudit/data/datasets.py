"""Downloads the paper's datasets and preprocesses them as its authors do."""

import ast
import filecmp
import gzip
import hashlib
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import httpx
import polars as pl

from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.core.files import reject_foreign_files
from seqaudit.data.dataset_sources import DATASET_SOURCES
from seqaudit.data.formats import open_table, select_text_columns
from seqaudit.data.reading import filter_k_core
from seqaudit.data.spec import DataSpec
from seqaudit.data.timestamps import parse_timestamps

K_CORE = 5
# Called with the number of bytes received, and the Content-Length if the server sends one.
DownloadProgress = Callable[[int, int | None], None]
MAX_FILE_BYTES = 4 * 2**30  # the largest published file, Last.fm's log, is about 2.5 GB uncompressed
_CHUNK_BYTES = 2**20
_STEAM_BATCH_SIZE = 100_000


def get_dataset(
    name: str,
    output_directory: Path,
    mirror: str | None = None,
    on_progress: DownloadProgress = lambda size, total: None,
) -> list[Path]:
    """Write `name`.csv, and the titles file if one is published, to `output_directory`. Return their paths."""
    source = DATASET_SOURCES[name]
    url = f"{mirror.rstrip('/')}/{source.file_name}" if mirror else source.url
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        # On the same file system as the output, so that a failure leaves no partial file and success is a rename.
        with TemporaryDirectory(dir=output_directory, prefix=".download-") as temporary_directory:
            download_path = Path(temporary_directory, source.file_name)
            download_file(url, download_path, on_progress)
            log_path = extract_member(download_path, source.log_member) if source.log_member else download_path
            if source.log_md5:
                verify_md5(log_path, source.log_md5)
            paths = [Path(temporary_directory, f"{name}.csv")]
            if source.titles_member:
                titles_path = extract_member(download_path, source.titles_member)
                paths.append(titles_path.rename(titles_path.with_name(f"{name}-{titles_path.name}")))
            _preprocess_events(_READERS[name](log_path), log_path.name).write_csv(paths[0])
            # A CSV has no signature. Preprocessing is deterministic, so an earlier download has the same bytes.
            reject_foreign_files(
                output_directory / path.name
                for path in paths
                if not _has_same_bytes(path, output_directory / path.name)
            )
            return [path.replace(output_directory / path.name) for path in paths]
    except OSError as error:
        raise InputError(f"cannot write into {output_directory.name}: {error.strerror or error}") from None


def _has_same_bytes(path: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(path, other, shallow=False)


def _preprocess_events(events: pl.DataFrame, file_name: str) -> pl.DataFrame:
    """Drop consecutive duplicates, filter to the 5-core, and sort by user, timestamp and item."""
    user, item = pl.col("user_id"), pl.col("item_id")
    events = events.drop_nulls().filter(user.ne_missing(user.shift()) | item.ne_missing(item.shift()))
    if events.is_empty():
        raise InputError(f"{file_name} contains no interactions")
    times = parse_timestamps(events["timestamp"], None, lambda index: f"{file_name}: ")
    events = events.with_columns(timestamp=pl.Series(times.seconds).cast(pl.Int64))
    users, items = (events[name].rank("dense").to_numpy() for name in ("user_id", "item_id"))
    return events[filter_k_core(users, items, K_CORE)].sort("user_id", "timestamp", "item_id", maintain_order=True)


def _read_columns(path: Path, separator: str, columns: dict[str, int]) -> pl.DataFrame:
    # Last.fm's track names contain unbalanced quotes. Only MovieLens-20M has a header.
    spec = DataSpec(layout="ratings", separator=separator, encoding="utf-8", literal_quotes=True)
    with open_table(path, spec, lambda names: "userId" in names) as table:
        if len(table.names) <= max(columns.values()):
            raise InputError(f"expected at least {max(columns.values()) + 1} columns, got {len(table.names)}")
        return select_text_columns(table, columns)


def _read_ratings(path: Path, separator: str = ",") -> pl.DataFrame:
    return _read_columns(path, separator, {"user_id": 0, "item_id": 1, "rating": 2, "timestamp": 3})


def _read_movielens(path: Path) -> pl.DataFrame:
    ratings = _read_ratings(path, "::" if path.suffix == ".dat" else ",")
    # The authors break timestamp ties by numeric item id.
    return ratings.with_columns(pl.col("user_id", "item_id").cast(pl.Int64, strict=False))


def _read_lastfm(path: Path) -> pl.DataFrame:
    """Read the listening log, with artists as items."""
    return _read_columns(path, "tab", {"user_id": 0, "item_id": 2, "timestamp": 1})


def _read_steam(path: Path) -> pl.DataFrame:
    schema = dict.fromkeys(("user_id", "item_id", "timestamp"), pl.String)
    batches = [pl.DataFrame(schema=schema)]
    for rows in batched(_read_steam_reviews(path), _STEAM_BATCH_SIZE):
        batches.append(pl.DataFrame(rows, schema=schema, orient="row"))
    return pl.concat(batches)


def _read_steam_reviews(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield (user, item, date) for each line, which is a Python dict literal and not JSON.

    Users get sequential numbers, because usernames are arbitrary text.
    """
    user_numbers: dict[str, int] = {}
    try:
        with gzip.open(path, "rt", encoding="utf-8") as file:
            while line := file.readline(2**20):
                review = ast.literal_eval(line)
                user = user_numbers.setdefault(review["username"], len(user_numbers) + 1)
                yield str(user), str(review["product_id"]), str(review["date"])
    except (OSError, EOFError, zlib.error, SyntaxError, ValueError, TypeError, KeyError):
        raise InputError(f"{path.name} is corrupt, or is not the published file") from None


_READERS: dict[str, Callable[[Path], pl.DataFrame]] = {
    "beauty": _read_ratings,
    "ml-1m": _read_movielens,
    "ml-20m": _read_movielens,
    "lastfm": _read_lastfm,
    "steam": _read_steam,
}


def download_file(url: str, path: Path, on_progress: DownloadProgress) -> None:
    try:
        with (
            httpx.Client(follow_redirects=True, timeout=60, event_hooks={"response": [_reject_downgrade]}) as client,
            client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
        ):
            if not response.is_success:
                raise SeqauditError(f"{url} returned HTTP {response.status_code}. Pass --mirror if it has moved")
            content_length = response.headers.get("Content-Length")
            total_bytes = int(content_length) if content_length else None
            _check_size(path.name, total_bytes or 0)
            _write_chunks(response.iter_raw(_CHUNK_BYTES), path, lambda size: on_progress(size, total_bytes))
    except (httpx.InvalidURL, httpx.UnsupportedProtocol):
        raise InputError("--mirror must be an http or https URL") from None
    except httpx.HTTPError as error:
        raise SeqauditError(f"cannot download {url}: {error}. Pass --mirror to fetch it from another server") from None


def _reject_downgrade(response: httpx.Response) -> None:
    """Raise SeqauditError before a redirect from HTTPS to plain HTTP is followed."""
    if response.has_redirect_location and response.url.scheme == "https":
        location = response.url.join(response.headers["Location"])
        if location.scheme != "https":
            raise SeqauditError(f"{response.url} redirects to {location}, which is not HTTPS. Pass --mirror")


def verify_md5(path: Path, expected: str) -> None:
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if actual != expected:
        raise InputError(f"{path.name} is not the published file: its MD5 checksum is {actual}, expected {expected}")


def extract_member(archive: Path, member: str) -> Path:
    """Extract `member` into the directory of `archive` and return its path. Paths in the archive are never used."""
    path = archive.with_name(Path(member).name)
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zip_file:
                _check_size(path.name, zip_file.getinfo(member).file_size)
                _copy_stream(zip_file.open(member), path)
            return path
        with tarfile.open(archive, "r|gz") as tar_file:
            for entry in tar_file:
                _check_size(path.name, entry.size)
                if entry.name == member and entry.isfile() and (source := tar_file.extractfile(entry)):
                    _copy_stream(source, path)
                    return path
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError):
        raise InputError(f"{archive.name} is corrupt, or is not an archive") from None
    except KeyError:
        pass
    raise InputError(f"{archive.name} does not contain {member}")


def _copy_stream(source: IO[bytes], path: Path) -> None:
    with source:
        _write_chunks(iter(partial(source.read, _CHUNK_BYTES), b""), path, lambda size: None)


def _write_chunks(chunks: Iterable[bytes], path: Path, on_write: Callable[[int], None]) -> None:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            _check_size(path.name, file.tell())
            on_write(file.tell())


def _check_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
