"""Requests to an object store: whom to ask, what to try again, and what to say when that fails.

No text of the library or the server reaches a message, since it may quote a credential.
"""

import errno
import functools
import os
import posixpath
import re
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from official.errors import RunError, UserError

T = TypeVar("T")

SCHEMES = ("s3:/", "gs:/")  # `Path` makes one slash of a URL's two.
SECONDS_TO_RETRY = 120.0

_SECONDS_OF_SILENCE = 20  # A request that gets no byte for so long is sent again.
_STATUS = re.compile(r"status code: (\d{3})")
_ERROR_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_PASSING_STATUSES = ("408", "409", "429")  # Besides the server's own faults, from 500.
_connecting = threading.Lock()  # Many threads may make their first request at once.


class Location(NamedTuple):
    """An object, or the folder that the keys of some objects begin with."""

    bucket: str  # Such as "s3://name".
    key: str  # It is empty for the whole bucket.

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".removesuffix("/")

    def child(self, name: str) -> "Location":
        return Location(self.bucket, posixpath.join(self.key, name))

    def holds(self, other: "Location") -> bool:
        is_inside = not self.key or f"{other.key}/".startswith(f"{self.key}/")
        return is_inside and other.bucket == self.bucket


class Version(NamedTuple):
    """What tells an object from an earlier one of its name."""

    size: int
    etag: str  # As the store writes it. For a small object in S3, it is the MD5 in quotes.


class Changed(Exception):
    """An object is not as a request has demanded."""


class Unreachable(RunError):
    """The store has not answered, for longer than faults take to pass."""


def locate(path: str | Path) -> Location:
    scheme, _, rest = posixpath.normpath(path).partition(":")
    name, _, key = rest.lstrip("/").partition("/")
    if "@" in name or ":" in name:  # The URL is not repeated, since it holds a secret.
        raise UserError(
            "A bucket's URL has credentials in it.",
            advice="Give them in the provider's own variables.",
        )
    return Location(f"{scheme}://{name}", key)


def find(place: Location) -> Version | None:
    try:
        meta = _request(place, lambda store: store.head(place.key)) if place.key else None
    except FileNotFoundError:
        return None
    return _version_of(meta) if meta else None


def list_below(place: Location) -> dict[str, Version]:
    """The objects at any depth, by key. A store gives them in pages of a thousand."""
    found: dict[str, Version] = {}

    def read_pages(store: Any) -> None:
        for page in store.list(place.key or None, chunk_size=1000):
            found.update((meta["path"], _version_of(meta)) for meta in page)

    _request(place, read_pages)
    return found


def has_below(place: Location) -> bool:
    return bool(_request(place, lambda store: next(store.list(place.key or None, chunk_size=1), 0)))


def get(place: Location, span: range | None = None, etag: str | None = None) -> bytes:
    """Returns an object, or a span of it. With `etag`, any other version raises `Changed`."""
    options: dict[str, Any] = {"if_match": etag} if etag else {}
    if span is not None:
        options["range"] = span.start, span.stop
    return _request(place, lambda store: store.get(place.key, options=options).bytes().to_bytes())


def put(place: Location, content: bytes | Path) -> None:
    """A large object is sent in parts, and appears only once the last has arrived."""
    _request(place, lambda store: store.put(place.key, content), is_writing=True)


def put_if(place: Location, content: bytes, expected: dict[str, str] | None) -> dict[str, str]:
    """Writes an object only over the `expected` version of it, or with None only where it is new.

    Returns:
        What to expect from now on.

    Raises:
        Changed: It was not as expected.
    """
    try:
        written = _request(
            place,
            lambda store: store.put(place.key, content, mode=expected or "create"),
            is_writing=True,
        )
    except FileNotFoundError:
        raise Changed from None
    return _as_expectation(written)


def get_with_expectation(place: Location) -> tuple[bytes, dict[str, str]] | None:
    """An object's content, and what `put_if` takes to replace just that."""

    def read(store: Any) -> tuple[bytes, dict[str, str]]:
        response = store.get(place.key)
        expectation = _as_expectation(response.meta)
        return response.bytes().to_bytes(), expectation

    try:
        return _request(place, read)
    except FileNotFoundError:
        return None


def delete(place: Location) -> None:
    try:
        _request(place, lambda store: store.delete(place.key), is_writing=True)
    except FileNotFoundError:
        return


def forget_connections() -> None:
    """The next request reads the credentials and the endpoint anew."""
    _store_of.cache_clear()


def _request(place: Location, send: Callable[[Any], T], is_writing: bool = False) -> T:
    """The library repeats a request that fails. This also repeats one whose body breaks off."""
    with _connecting:
        store = _store_of(place.bucket)
    from obstore import exceptions

    deadline, pause = time.monotonic() + SECONDS_TO_RETRY, 0.05
    while True:
        try:
            return send(store)
        except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
            raise Changed from None
        except (exceptions.InvalidPathError, UnicodeError):
            raise UserError(f"{place} is, or holds, a name that cannot be a file's.") from None
        except (exceptions.BaseError, OSError) as error:
            _raise_if_lasting(place, error, is_writing)
        if time.monotonic() > deadline:
            raise Unreachable(
                f"{place.bucket} has not been reachable for {SECONDS_TO_RETRY:g} s.",
                advice="Check the network and the endpoint. What was saved before is whole.",
            )
        time.sleep(pause)
        pause = min(2 * pause, 5)


def _raise_if_lasting(place: Location, error: Exception, is_writing: bool) -> None:
    status, code = (_first(pattern, str(error)) for pattern in (_STATUS, _ERROR_CODE))
    is_listing = "list request" in str(error)
    if code == "NoSuchBucket" or (status == "404" and is_listing):
        raise UserError(
            f"There is no bucket {place.bucket}.", advice="Check its name, and the endpoint."
        ) from None
    if code == "NoSuchUpload":  # The answer to its last request was lost. All is sent again.
        return
    if isinstance(error, FileNotFoundError):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(place)) from None
    if "redirect" in str(error).lower() or code == "AuthorizationHeaderMalformed":
        raise UserError(
            f"{place.bucket} is in another region.", advice="Name that in AWS_DEFAULT_REGION."
        ) from None
    if status.startswith("4") and status not in _PASSING_STATUSES and code != "RequestTimeout":
        variables = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
        if place.bucket.startswith("gs"):
            variables = "GOOGLE_APPLICATION_CREDENTIALS"
        raise UserError(
            f"{place} may not be {'written' if is_writing else 'read'} ({code or status}).",
            advice=f"Check {variables}, and what that account may do.",
        ) from None


@functools.cache
def _store_of(bucket: str) -> Any:
    scheme, _, name = bucket.partition("://")
    try:
        return (_connect_to_s3 if scheme == "s3" else _connect_to_google)(name)
    except ImportError as error:
        raise UserError(
            f"{bucket} needs {error.name}.",
            advice='In Samestep\'s checkout, run: pip install ".[buckets]"',
        ) from None
    except UserError:
        raise
    except Exception as error:  # A faulty file of credentials may raise nearly anything.
        raise UserError(
            f"The credentials or the settings for {bucket} cannot be used "
            f"({type(error).__name__}).",
            advice="Check them with the provider's own tool.",
        ) from None


def _connect_to_s3(name: str) -> Any:
    """AWS's own library finds the credentials, the region and the endpoint, as its tools do."""
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.store import S3Store

    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
    if session.get_credentials() is None:
        raise UserError(
            f"There are no credentials for s3://{name}.",
            advice="Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
        )
    endpoint = session.client("s3").meta.endpoint_url
    options = _options(endpoint)
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        options["client_options"]["root_certificate"] = Path(bundle).read_bytes()
    # Temporary credentials are renewed a quarter of an hour before they end.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
    return S3Store(name, endpoint=endpoint, credential_provider=provider, **options)


def _connect_to_google(name: str) -> Any:
    from obstore.store import GCSStore

    emulator = os.environ.get("STORAGE_EMULATOR_HOST")
    options = _options(emulator or "")
    if emulator:
        options |= {"base_url": emulator, "skip_signature": True}
    return GCSStore(name, **options)


def _options(endpoint: str) -> dict[str, Any]:
    silence = timedelta(seconds=min(_SECONDS_OF_SILENCE, SECONDS_TO_RETRY))
    return {
        "client_options": {
            "allow_http": endpoint.startswith("http://"),
            "read_timeout": silence,
            "timeout": timedelta(hours=1),  # By default, no download could take over 30 s.
        },
        "retry_config": {"retry_timeout": timedelta(seconds=SECONDS_TO_RETRY / 4)},
    }


def _version_of(meta: Any) -> Version:
    return Version(meta["size"], meta["e_tag"] or "")


def _as_expectation(meta: Any) -> dict[str, str]:
    """S3 goes by the first, and Google by the second."""
    return {key: meta[key] for key in ("e_tag", "version") if meta[key]}


def _first(pattern: re.Pattern[str], text: str) -> str:
    match = pattern.search(text)
    return match[1] if match else ""
