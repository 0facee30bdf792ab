"""The installed packages, and where those that are not from an index came from."""

import hashlib
import json
import os
import posixpath
import re
import subprocess
from importlib import metadata
from typing import Any
from urllib.parse import unquote, urlsplit

_GIT_SECONDS = 20


def installed_packages() -> dict[str, dict[str, Any]]:
    """By normalised name. Of two copies, the one that `import` would find."""
    packages: dict[str, dict[str, Any]] = {}
    for distribution in metadata.distributions():
        try:
            fields = distribution.metadata
        except (OSError, ValueError, TypeError):  # What an interrupted install leaves.
            continue
        if fields is None or "Name" not in fields or "Version" not in fields:
            continue
        name = re.sub(r"[-_.]+", "-", fields["Name"]).lower()
        if name not in packages:
            packages[name] = {"version": fields["Version"], **_origin(distribution)}
    return dict(sorted(packages.items()))


def _origin(distribution: metadata.Distribution) -> dict[str, Any]:
    try:
        origin = json.loads(distribution.read_text("direct_url.json") or "")
        url = urlsplit(origin["url"])
    except (ValueError, KeyError, TypeError):
        # `setup.py develop` leaves only an egg-info, in the source folder.
        folder = os.path.abspath(str(distribution.locate_file("")))
        is_developed = distribution.read_text("PKG-INFO") and not folder.endswith("-packages")
        return _editable(folder) if is_developed else {}

    if url.scheme == "file" and origin.get("dir_info", {}).get("editable"):
        return _editable(os.path.join(unquote(url.path), origin.get("subdirectory", "")))
    commit = origin.get("vcs_info", {}).get("commit_id")
    if url.scheme == "file":
        source = unquote(url.path)
    elif "@" in url.path + url.query + url.fragment:
        source = f"{url.scheme}://..."  # A password with a slash in it reads as a host and a path.
    else:
        # Private indexes put tokens in the path of a download, too.
        path = url.path if commit else f"/.../{posixpath.basename(url.path)}"
        source = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{path}"
    return {"source": source, "commit": commit} if commit else {"source": source}


def _editable(folder: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"editable": True, "source": os.path.normpath(folder), "commit": None}
    try:
        # The folder may lie, untracked, inside some other repository.
        _git(folder, "ls-files", "--error-unmatch", ".")
        facts["commit"] = _git(folder, "rev-parse", "HEAD").decode().strip()
        edits = _git(folder, "diff-index", "--patch", "--binary", "HEAD")
    except (OSError, subprocess.SubprocessError):
        return facts
    # A digest tells two sets of edits apart without holding either.
    return facts | {"uncommitted": hashlib.sha256(edits).hexdigest()[:12] if edits else None}


def _git(folder: str, *arguments: str) -> bytes:
    # Inside a git hook, these name the repository that runs it.
    elsewhere = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}
    return subprocess.check_output(
        ["git", "-C", folder, *arguments],
        env={name: value for name, value in os.environ.items() if name not in elsewhere},
        stdin=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        timeout=_GIT_SECONDS,
    )
