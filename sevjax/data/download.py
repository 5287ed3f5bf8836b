"""Downloads a public file once, into the cache."""

import importlib.metadata
from pathlib import Path

import pooch

from sevjax.errors import InputError
from sevjax.files.storage import get_cache_directory


def download_file(url: str, name: str, checksum: str) -> Path:
    """Returns the cached copy of `url`, which is kept only if it has `checksum` ("sha256:…")."""
    path = get_cache_directory().absolute() / "downloads" / name
    if not path.exists():
        # Zenodo rejects the default User-Agent of `requests`.
        agent = f"sevjax/{importlib.metadata.version('sevjax')}"
        downloader = pooch.HTTPDownloader(progressbar=True, headers={"User-Agent": agent})
        try:
            pooch.retrieve(url, checksum, fname=name, path=path.parent, downloader=downloader)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if "hash" in str(error) else str(error)[:200]
            raise InputError(
                f"Cannot download {url}: {cause}. Try again, or download it manually and pass its "
                "directory with --config.data.dir=DIRECTORY."
            ) from error
    return path
