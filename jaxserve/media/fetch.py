"""The bytes behind a request's URLs. A server goes to no host and reads no folder that its operator has not named."""

import asyncio
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NoReturn

import aiohttp
from yarl import URL

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.media.images import from_data_url

FETCH_SECONDS = 20.0  # for all of a request's URLs
MAX_REDIRECTS = 5
MAX_URL_LENGTH = 8192  # but for a data URL

_MOST_FETCHING = 32  # requests at a time: each is short, and may bring in `max_bytes`
_MOST_OPEN = 8  # of one request's URLs at a time: a batch of Triton's may have hundreds


class Fetcher:
    """`domains` are hosts, each with or without a port. `max_bytes` is for all of a request's media together."""

    def __init__(self, domains: Iterable[str], folder: str | None, max_bytes: int) -> None:
        self._hosts = set(map(_host, domains))
        self._folder, self._max_bytes = folder, max_bytes
        self._turns = asyncio.Semaphore(_MOST_FETCHING)

    async def fetch(self, urls: Mapping[str, str], most: int) -> list[bytes]:
        """The content of each URL, which is keyed by its field. Nothing is fetched unless all are allowed."""
        if len(urls) > most:
            raise InvalidInputError(f"{list(urls)[most]} is one too many: max_num_images is {most}")
        sources = {field: self._source(field, url) for field, url in urls.items()}
        budget = _Budget(self._max_bytes)
        if all(isinstance(source, str) for source in sources.values()):
            return [await self._load(field, source, budget) for field, source in sources.items()]
        deadline, turns = asyncio.get_running_loop().time() + FETCH_SECONDS, asyncio.Semaphore(_MOST_OPEN)

        async def load(field: str) -> bytes:
            try:
                async with asyncio.timeout_at(deadline), turns:
                    return await self._load(field, sources[field], budget)
            except TimeoutError:
                raise InvalidInputError(f"{field} could not be fetched in {FETCH_SECONDS:g} s") from None

        async with self._turns:
            tasks = [asyncio.create_task(load(field)) for field in sources]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    def _source(self, field: str, text: str) -> str | Path | URL:
        if text[:5].lower() == "data:":
            return text
        try:
            url = URL(checks.text(field, text, MAX_URL_LENGTH))
        except (ValueError, IndexError):
            url = URL()
        if url.scheme in ("http", "https"):
            return self._allowed(field, url)
        if url.scheme != "file" or url.raw_authority not in ("", "localhost"):
            checks.refuse(field, "a URL that starts with data:, http://, https:// or file:///", text)
        if self._folder is None:
            raise InvalidInputError(
                f"{field} names a file, and the server has no --allowed-local-media-path: send a data URL"
            )
        return inside(self._folder, url.path, field, "--allowed-local-media-path")

    def _allowed(self, field: str, url: URL) -> URL:
        if url.scheme not in ("http", "https") or not self._hosts & {(url.raw_host, None), (url.raw_host, url.port)}:
            raise InvalidInputError(
                f"{field} leads to a host that is not among the server's --allowed-media-domains: send a data URL"
            )
        if url.raw_user is not None or url.raw_password is not None:
            raise InvalidInputError(f"{field} may not hold a user name or password")
        return url

    async def _load(self, field: str, source: str | Path | URL, budget: "_Budget") -> bytes:
        if isinstance(source, URL):
            return await self._download(field, source, budget)
        if isinstance(source, Path):
            return await asyncio.to_thread(_read, field, source, budget)
        data = await asyncio.to_thread(from_data_url, field, source)
        budget.spend(field, len(data))
        return data

    async def _download(self, field: str, url: URL, budget: "_Budget") -> bytes:
        """A session of its own, with no proxy, .netrc or cookie: nothing passes from one caller to the next."""
        session = aiohttp.ClientSession(
            trust_env=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            headers={"Accept-Encoding": "identity", "User-Agent": "jaxserve"},
        )
        try:
            async with session:
                for _ in range(MAX_REDIRECTS + 1):
                    async with session.get(url, allow_redirects=False) as reply:
                        if reply.status in (301, 302, 303, 307, 308) and "Location" in reply.headers:
                            url = self._allowed(field, url.join(URL(reply.headers["Location"])))
                            continue
                        if reply.status != 200:
                            _fail(field, f"its host answered with status {reply.status}")
                        budget.check(field, reply.content_length or 0)
                        data = bytearray()
                        async for piece in reply.content.iter_any():
                            budget.spend(field, len(piece))
                            data += piece
                        return bytes(data)
        except InvalidInputError:
            raise
        except (aiohttp.ClientError, OSError, ValueError, IndexError) as error:  # its text may quote the host's reply
            _fail(field, type(error).__name__)
        _fail(field, f"it is redirected more than {MAX_REDIRECTS} times")


class _Budget:
    def __init__(self, most: int) -> None:
        self._most = self._left = most

    def check(self, field: str, size: int) -> None:
        if size > self._left:
            raise InvalidInputError(f"{field} is too large: max_media_bytes is {self._most}, for a whole request")

    def spend(self, field: str, size: int) -> None:
        self.check(field, size)
        self._left -= size


def _host(domain: str) -> tuple[str, int | None]:
    """An entry of --allowed-media-domains, as a URL would spell its host, and its port if it has one."""
    try:
        url = URL(f"//{domain}")
        if url.raw_host and not set(domain) & set("/@?#*, "):
            return url.raw_host, url.explicit_port
    except (ValueError, IndexError):
        pass
    checks.refuse("each of --allowed-media-domains", "one host, as example.com, example.com:8443 or [::1]", domain)


def inside(folder: str, path: str, field: str, flag: str) -> Path:
    """`path` with its links resolved. The refusal does not tell whether something outside `folder` exists."""
    root = os.path.realpath(folder)
    try:
        if (resolved := Path(os.path.realpath(os.path.join(root, path)))).is_relative_to(root):
            return resolved
    except (OSError, ValueError):
        pass
    raise InvalidInputError(f"{field} must be inside the server's {flag}")


def _read(field: str, path: Path, budget: _Budget) -> bytes:
    """`path` had no link when it was checked. It is opened a name at a time, in case one has been put there since."""
    descriptor = os.open(path.anchor, os.O_RDONLY)
    try:
        for name in path.parts[1:-1]:
            flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
            descriptor, parent = os.open(name, flags, dir_fd=descriptor), descriptor
            os.close(parent)
        found = os.stat(path.name, dir_fd=descriptor, follow_symlinks=False)
        if not stat.S_ISREG(found.st_mode):
            _fail(field, "it is not a regular file")
        budget.spend(field, found.st_size)
        with open(os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor), "rb") as file:
            return file.read(found.st_size) or b""
    except OSError as error:
        _fail(field, error.strerror or type(error).__name__)
    finally:
        os.close(descriptor)


def _fail(field: str, cause: str) -> NoReturn:
    raise InvalidInputError(f"{field} could not be fetched: {cause}") from None
