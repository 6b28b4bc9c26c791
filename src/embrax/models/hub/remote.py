"""Fetching a repository's files from the Hub, and telling "not found" from a failure."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import embrax as ex


class HubError(ex.EmbraxError, ConnectionError):
    """The Hub neither gave a file nor said that there is none."""


class GatedError(ex.ConfigError, FileNotFoundError):
    """The Hub has the model, but not for this user."""


class NotFoundError(ex.EmbraxError, FileNotFoundError):
    """A folder or the Hub has no such file, or the Hub may not be asked and none is cached."""


class Repository:
    """The files of one commit: that of the first file, since a branch may move between two."""

    def __init__(self, name: str, revision: str | None) -> None:
        try:
            import huggingface_hub
        except ImportError:
            raise ex.ConfigError(
                f"{name} is not a folder, and a download from the Hub needs huggingface_hub. "
                "Run pip install 'embrax[hub]'."
            ) from None
        self.name, self.revision = name, revision
        self._client: Any = huggingface_hub
        self._snapshot: Path | None = None

    def fetch(self, file: str) -> Path:
        """A file that must be there. If the Hub fails, the cache's copy will do."""
        options: dict[str, Any] = {"revision": self.revision}
        try:
            with self._asking(file):
                path = Path(self._client.hf_hub_download(self.name, file, **options))
        except HubError as error:
            try:  # The client looks in its cache after most failures, but not after a proxy's.
                options["local_files_only"] = True
                path = Path(self._client.hf_hub_download(self.name, file, **options))
            except FileNotFoundError:
                raise error from error.__cause__
        if self._snapshot is None and re.fullmatch("[0-9a-f]{40}", path.parent.name):
            self._snapshot, self.revision = path.parent, path.parent.name
        return path

    def find(self, file: str) -> Path | None:
        """A file that may be absent. A commit never changes, so the Hub is asked only once."""
        if self._is_known_absent(file):
            return None
        try:
            return self.fetch(file)
        except NotFoundError:
            return None

    def names_in(self, folder: str) -> list[str]:
        """The files in a folder that may be absent."""
        if self._is_known_absent(folder):
            return []
        cached = self._snapshot.glob(f"{folder}/*") if self._snapshot else ()
        names = [f"{folder}/{file.name}" for file in cached]
        try:
            with self._asking(folder):
                listed = self._client.list_repo_tree(self.name, folder, revision=self.revision)
                return [entry.path for entry in listed]
        except (NotFoundError, HubError) as error:
            if isinstance(error, HubError) and not names:
                raise
            return names

    def _absence_record(self, file: str) -> Path | None:
        """The empty file by which the client's cache remembers a "not found"."""
        if self._snapshot is None or self._snapshot.parent.name != "snapshots":
            return None
        return self._snapshot.parents[1] / ".no_exist" / self._snapshot.name / file

    def _is_known_absent(self, file: str) -> bool:
        record, snapshot = self._absence_record(file), self._snapshot
        return bool(record and snapshot and record.is_file() and not (snapshot / file).exists())

    @contextlib.contextmanager
    def _asking(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Which HTTP library's errors these are depends on the version.
            raise self._explain(file, error) from error

    def _explain(self, file: str, error: Exception) -> Exception:
        def is_a(name: str) -> bool:
            return isinstance(cause, getattr(self._client.errors, name, ()))

        # The client reports most failures as a file missing from its cache, with the true cause.
        cause = error.__cause__ or error if isinstance(error, FileNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if is_a("GatedRepoError"):
            return GatedError(
                f"{self.name} is gated. Accept its terms on its page of the Hub, and log in with "
                "`hf auth login` or set HF_TOKEN."
            )
        if is_a("OfflineModeIsEnabled"):
            return NotFoundError(
                f"{self.name} is not a folder, and the cache has no {file} for it. Unset "
                "HF_HUB_OFFLINE to download it."
            )
        if is_a("RepositoryNotFoundError") or is_a("RevisionNotFoundError"):
            # Once one file is there, this is a lost login, and says nothing of the other files.
            return (HubError if self._snapshot else NotFoundError)(
                f"{self.name} is not a folder, and the Hub gave no {file} for it: it knows no such "
                "model or revision. Check the name, and for a private model set HF_TOKEN."
            )
        if status == 404 or (is_a("EntryNotFoundError") and not is_a("LocalEntryNotFoundError")):
            # The client keeps this record only for the Hub's own 404, and not for a mirror's.
            if record := self._absence_record(file):
                with contextlib.suppress(OSError):
                    record.parent.mkdir(parents=True, exist_ok=True)
                    record.touch()
            return NotFoundError(f"{self.name} is not a folder, and the Hub has no {file} for it.")
        reason = f"it answered {status}" if status else f"{type(cause).__name__}: {cause}"
        fix = "Check HF_TOKEN and its rights" if status in (401, 403) else "Try again later"
        return HubError(
            f"The Hub did not give {file} of {self.name} ({reason}), and the cache has no copy. "
            f"{fix}, or set HF_HUB_OFFLINE=1 to do without the files that are not cached."
        )
