"""What a server fetches and reads for a request, and what it will not. Every host and file is the test's own."""

import asyncio
import base64
import os

import pytest

from jaxserve.errors import InvalidInputError
from jaxserve.media import fetch
from jaxserve.media.fetch import Fetcher
from tests.server.files_host import files_host


@pytest.fixture
def host():
    with files_host() as started:
        yield started


@pytest.fixture
def other():
    """One that is never allowed."""
    with files_host() as started:
        yield started
        assert started.asked == []


@pytest.fixture
def folder(tmp_path):
    (inner := tmp_path / "open" / "in ner").mkdir(parents=True)
    (inner / "é.png").write_bytes(b"inside")
    (tmp_path / "open-not").mkdir()
    (tmp_path / "open-not/a").write_bytes(b"outside")
    return tmp_path / "open"


def fetched(*urls, domains=(), folder=None, most=8):
    fetcher = Fetcher(domains, folder and str(folder), 1000)
    return asyncio.run(fetcher.fetch({f"url{index}": url for index, url in enumerate(urls)}, most))


def data_url(data):
    return "data:text/plain;base64," + base64.encodebytes(data).decode()


def test_each_kind_of_url_gives_its_bytes_in_order(host, folder):
    (folder / "link").symlink_to("in ner")
    (alias := folder.with_name("alias")).symlink_to(folder)
    urls = [f"{host.url}/to?/file/3", data_url(bytes(range(256))), (folder / "in ner/é.png").as_uri()]
    urls += [f"file://{alias}/link/../link/é.png", f"HTTP://{host.domain}/file/1"]
    wanted = [b"xxx", bytes(range(256)), b"inside", b"inside", b"x"]
    assert fetched(*urls, domains=[host.domain], folder=alias) == wanted
    assert fetched(f"{host.url}/file/2", domains=["127.0.0.1"]) == [b"xx"]


def test_nothing_but_data_is_allowed_by_default(other, folder):
    assert fetched(data_url(b"a")) == [b"a"]
    with pytest.raises(InvalidInputError, match=r"url0 .*--allowed-media-domains"):
        fetched(f"{other.url}/file/1")
    with pytest.raises(InvalidInputError, match=r"url0 .*--allowed-local-media-path"):
        fetched((folder / "in ner/é.png").as_uri())


def test_no_url_is_fetched_unless_all_are_allowed_and_few_enough(host, other):
    good = f"{host.url}/file/1"
    for bad in (
        f"{other.url}/file/1",
        f"http://localhost:{host.server_port}/file/1",
        f"http://{host.domain}@{other.domain}/file/1",
        f"{other.url}#@{host.domain}/",
        f"http://user:word@{host.domain}/file/1",
        f"ftp://{host.domain}/file/1",
        f"//{host.domain}/file/1",
        good + "0" * fetch.MAX_URL_LENGTH,
        *("http://[", "http://", "", "a.png", "\ud800"),
    ):
        with pytest.raises(InvalidInputError, match=r"^url1 "):
            fetched(good, bad, domains=[host.domain])
    with pytest.raises(InvalidInputError, match="url2 is one too many"):
        fetched(good, good, good, domains=[host.domain], most=2)
    assert host.asked == []


def test_a_redirect_is_checked_again(host, other, folder):
    for target in (f"{other.url}/file/1", f"//{other.domain}/file/1", (folder / "in ner/é.png").as_uri()):
        with pytest.raises(InvalidInputError, match="--allowed-media-domains"):
            fetched(f"{host.url}/to?{target}", domains=[host.domain], folder=folder)
    host.asked.clear()
    with pytest.raises(InvalidInputError, match="redirected more than 5 times"):
        fetched(f"{host.url}/loop", domains=[host.domain])
    assert len(host.asked) == 6


def test_no_proxy_password_or_cookie_is_used(host, other, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine localhost login user password word")
    for name, value in {"NETRC": str(tmp_path / "netrc"), "http_proxy": other.url, "no_proxy": ""}.items():
        monkeypatch.setenv(name, value)
    named = f"localhost:{host.server_port}"  # aiohttp keeps no cookie of an IP address anyway
    assert fetched(f"http://{named}/to?/file/1", domains=[named]) == [b"x"]
    assert not {"Authorization", "Cookie"} & {name for _, headers in host.asked for name in headers}


def test_a_host_that_fails_is_the_requests_fault(host, monkeypatch):
    for path, cause in (("/none", "its host answered with status 404$"), ("/cut", "ClientPayloadError$")):
        with pytest.raises(InvalidInputError, match=f"url0 could not be fetched: {cause}"):
            fetched(host.url + path, domains=[host.domain])
    monkeypatch.setattr(fetch, "FETCH_SECONDS", 0.05)
    with pytest.raises(InvalidInputError, match=r"could not be fetched in 0\.05 s"):
        fetched(f"{host.url}/stalled", domains=[host.domain])


def test_a_request_has_few_connections_at_a_time(host, monkeypatch):
    counts, download = [0], Fetcher._download

    async def counted(*given):
        counts.append(counts[-1] + 1)
        data = await download(*given)
        counts.append(counts[-1] - 1)
        return data

    monkeypatch.setattr(Fetcher, "_download", counted)
    monkeypatch.setattr(fetch, "_MOST_OPEN", 2)
    urls = [f"{host.url}/file/{size}" for size in range(5)]
    assert fetched(*urls, domains=[host.domain]) == [b"x" * size for size in range(5)]
    assert max(counts) == 2


def test_the_limit_of_bytes_is_for_all_together(host, folder):
    (folder / "a").write_bytes(bytes(400))
    allowed = {"domains": [host.domain], "folder": folder}
    others = data_url(bytes(400)), (folder / "a").as_uri()
    assert sum(map(len, fetched(*others, f"{host.url}/file/200", **allowed))) == 1000
    for urls in ([*others, f"{host.url}/file/201"], [f"{host.url}/endless"], [others[0]] * 3, [others[1]] * 3):
        with pytest.raises(InvalidInputError, match="too large: max_media_bytes is 1000"):
            fetched(*urls, **allowed)


def test_only_regular_files_inside_the_folder_are_read(folder):
    (folder / "file").symlink_to("../open-not/a")
    (folder / "out").symlink_to("../open-not")
    for path in ("/file", "/out/a", "/out/none", "/../open-not/a", "/%2e%2e/open-not/a", "-not/a", "/a%00"):
        with pytest.raises(InvalidInputError, match=r"^url0 must be inside the server's --allowed-local-media-path$"):
            fetched(folder.as_uri() + path, folder=folder)
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to("loop")
    for name, cause in (("pipe", "regular"), ("in%20ner", "regular"), ("loop", "regular"), ("none", "No such file")):
        with pytest.raises(InvalidInputError, match=cause):
            fetched(f"{folder.as_uri()}/{name}", folder=folder)


def test_a_link_that_appears_after_the_check_is_not_followed(folder, monkeypatch):
    def swapping(*arguments, inside=fetch.inside):
        path = inside(*arguments)
        (folder / "later").symlink_to("../open-not")
        return path

    monkeypatch.setattr(fetch, "inside", swapping)
    with pytest.raises(InvalidInputError, match="could not be fetched"):
        fetched(f"{folder.as_uri()}/later/a", folder=folder)


@pytest.mark.parametrize("domain", ["*", "*.a.test", "https://a.test", "a.test/b", "a.test,b.test", "a.test:x", ""])
def test_an_allowed_domain_is_one_host(domain):
    with pytest.raises(InvalidInputError, match="one host"):
        Fetcher([domain], None, 1)
