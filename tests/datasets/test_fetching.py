import gzip
import hashlib
import io
import socket
import struct
import sys
import tarfile
import threading
import zipfile
import zlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from torchmtl.data.datasets.catalogue import Source
from torchmtl.data.datasets.fetching import CACHE_VARIABLE, read_files

FILES = {"a.csv": b"x,y\n1,2\n", "b.csv": b"x,y\n3,4\n"}


def source(url, files=FILES):
    return Source("Example", url, {name: hashlib.sha256(content).hexdigest() for name, content in files.items()})


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(f"package/data/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def rarred(files):
    """A RAR 4 archive without compression."""

    def block(kind, flags, body):
        header = struct.pack("<BHH", kind, flags, 7 + len(body)) + body
        return struct.pack("<H", zlib.crc32(header) & 0xFFFF) + header

    blocks = [b"Rar!\x1a\x07\x00", block(0x73, 0, bytes(6))]
    for name, data in files.items():
        fields = struct.pack("<IIBIIBBHI", len(data), len(data), 2, zlib.crc32(data), 0, 20, 0x30, len(name), 0x20)
        blocks += [block(0x74, 0x8000, fields + name.encode()), data]
    return b"".join([*blocks, block(0x7B, 0x4000, b"")])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


@pytest.fixture
def publish(tmp_path):
    (root := tmp_path / "site").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def put(name, content):
            (root / name).write_bytes(content)
            return f"http://127.0.0.1:{server.server_port}/{name}"

        yield put
        server.shutdown()


@pytest.fixture
def offline():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield source(f"http://127.0.0.1:{closed.getsockname()[1]}/data.zip")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rar+inside.zip", zipped({"inner.rar": rarred(FILES)})),
        ("zip+inside.zip", zipped({"inner.zip": zipped({f"folder/{n}": c for n, c in FILES.items()}), "x.txt": b""})),
        ("package.tar.gz", tarred(FILES)),
    ],
    ids=["rar", "zip", "tar"],
)
def test_an_archive_is_downloaded_once(publish, cache, name, content):
    published = source(publish(name, content))
    assert read_files(published) == FILES
    publish(name, b"gone")
    assert read_files(published) == FILES
    assert [path.name for path in cache.iterdir()] == [name]


def test_a_plain_file_is_downloaded(publish):
    one = {"a.csv": FILES["a.csv"]}
    assert read_files(source(publish("a.csv", one["a.csv"]), one)) == one


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped(FILES | {"b.csv": b"changed"}), "b.csv in the download .* SHA-256"),
        (zipped({"a.csv": FILES["a.csv"]}), "lacks 'b.csv'"),
        (b"<html>Please sign in</html>", "cannot be read as an archive"),
    ],
    ids=["changed", "incomplete", "page"],
)
def test_a_wrong_download_is_refused_and_not_kept(publish, cache, content, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_files(source(publish("data.zip", content)), verify=False)
    assert not cache.exists()


def test_offline_the_error_gives_a_remedy_that_works(offline, cache):
    with pytest.raises(ConnectionError) as error:
        read_files(offline)
    assert f"Fetch {offline.url} and put it in {cache}." in str(error.value)
    cache.mkdir()
    (cache / "data.zip").write_bytes(zipped(FILES))
    assert read_files(offline) == FILES


def test_a_named_folder_is_checked_and_never_filled(offline, tmp_path, cache):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        read_files(offline, tmp_path / "mine")
    (folder := tmp_path / "mine" / "deep").mkdir(parents=True)
    (folder / "a.csv.gz").write_bytes(gzip.compress(FILES["a.csv"]))
    with pytest.raises(FileNotFoundError, match="lacks 'b.csv'. Fetch"):
        read_files(offline, folder.parent)
    (folder / "b.csv").write_bytes(b"edited")
    with pytest.raises(ValueError, match="SHA-256"):
        read_files(offline, folder.parent)
    assert read_files(offline, folder.parent, verify=False) == FILES | {"b.csv": b"edited"}
    (folder / "a.csv.gz").write_bytes(gzip.compress(FILES["a.csv"])[:-9])
    with pytest.raises(ValueError, match="damaged"):
        read_files(offline, folder.parent)
    assert not cache.exists()


def test_a_missing_libarchive_gives_its_remedy(offline, tmp_path, monkeypatch):
    (tmp_path / "data.zip").write_bytes(zipped(FILES))
    monkeypatch.setenv("LIBARCHIVE", str(tmp_path / "absent.so"))
    for name in [name for name in sys.modules if name.startswith("libarchive")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match="apt install libarchive13"):
        read_files(offline, tmp_path)
