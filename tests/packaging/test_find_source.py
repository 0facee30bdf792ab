"""How the build gets a dependency's source, from a local server and a stand-in for apt."""

import hashlib
import io
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")
TIMEOUT = 4  # Seconds. On a busy machine the server's thread can stall for more than one.

pytestmark = [pytest.mark.any_torch, pytest.mark.skipif(not CMAKE, reason="needs CMake")]


def make_archive():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("upstream-1.0/from_archive"))
    return archive.getvalue()


ARCHIVE = make_archive()
SHA256 = hashlib.sha256(ARCHIVE).hexdigest()


class Host(BaseHTTPRequestHandler):
    """The first folder of a path says how the host behaves."""

    def do_GET(self):
        self.server.requests.append(self.path)
        behaviour = self.path.split("/")[1]
        if behaviour == "silent":
            self.rfile.read(1)  # Returns when the client gives up.
        elif behaviour == "missing":
            self.send_error(404)
        else:
            body = ARCHIVE + b"\0" if behaviour == "altered" else ARCHIVE
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.trickle(body) if behaviour == "slow" else self.wfile.write(body)

    def trickle(self, body):
        for start in range(0, len(body), 8):
            try:
                self.wfile.write(body[start : start + 8])
            except ConnectionError:
                return
            time.sleep(1.5 * TIMEOUT * 8 / len(body))


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def find(tmp_path, host):
    """Runs keel_find_source for each name. Returns the files in the sources, or else the error."""
    shutil.copy(ROOT / "cmake/find_source.cmake", tmp_path)
    (tmp_path / "apt_fetch.sh").write_text(
        'test "$2" != unpackaged && mkdir -p "$4/$2" && touch "$4/$2/from_apt"'
    )

    def run(behaviour, names=("one",), **options):
        script = ["cmake_minimum_required(VERSION 3.25)", "include(find_source.cmake)"]
        for name in names:
            script += [
                f"keel_find_source({name} VERSION 1.0 APT_PACKAGE {name}",
                f"  URL {host.url}/{behaviour}/{name} SHA256 {SHA256})",
                f'message("${{{name}_source}}")',
            ]
        (tmp_path / "script.cmake").write_text("\n".join(script))
        options["KEEL_DOWNLOAD_TIMEOUT"] = TIMEOUT
        command = [CMAKE, *(f"-D{k}={v}" for k, v in options.items()), "-P", "script.cmake"]
        result = subprocess.run(
            command, cwd=tmp_path, env={"PATH": "/usr/bin:/bin"}, capture_output=True, text=True
        )
        if result.returncode:
            return " ".join(result.stderr.split())
        return [file.name for line in result.stderr.splitlines() for file in Path(line).iterdir()]

    return run


def test_the_pinned_archive_is_preferred_and_downloaded_once(find, host):
    assert find("good") == find("good") == ["from_archive"]
    assert host.requests == ["/good/one"]


def test_an_archive_with_another_hash_stops_the_build_and_leaves_no_source(find):
    assert "must have the SHA-256" in find("altered")
    assert "must have the SHA-256" in find("altered")
    assert find("good") == ["from_archive"]


def test_a_failed_download_falls_back_to_the_distribution_and_is_not_tried_again(find, host):
    assert find("missing") == find("missing") == ["from_apt"]
    assert host.requests == ["/missing/one"]


def test_a_silent_host_is_waited_for_only_once(find, host):
    assert find("silent", ["one", "two"]) == ["from_apt", "from_apt"]
    assert host.requests == ["/silent/one"]


def test_a_slow_host_may_take_longer_than_the_timeout(find):
    assert find("slow") == ["from_archive"]


def test_with_no_source_anywhere_the_error_names_the_ways_out(find):
    error = find("missing", ["unpackaged"])
    assert "KEEL_ARCHIVE_MIRROR, or set FETCHCONTENT_SOURCE_DIR_UNPACKAGED" in error


def test_a_mirror_may_be_a_local_folder(find, host, tmp_path):
    (tmp_path / "one-1.0.tar.gz").write_bytes(ARCHIVE)
    assert find("missing", KEEL_ARCHIVE_MIRROR=tmp_path.as_uri()) == ["from_archive"]
    assert host.requests == []


def test_a_given_source_folder_is_used_and_must_exist(find, host, tmp_path):
    folder = tmp_path / "mine"
    assert "must be a folder" in find("good", FETCHCONTENT_SOURCE_DIR_ONE=folder)
    folder.mkdir()
    (folder / "from_user").touch()
    assert find("good", FETCHCONTENT_SOURCE_DIR_ONE=folder) == ["from_user"]
    assert host.requests == []
