"""Telling what a file is from its first bytes, whatever its name."""

import errno
import os
import re
from pathlib import Path
from typing import Literal

from embrax.core.errors import RecordError

_AGAIN = "Download it again."
_NOT_WEIGHTS = (
    (
        rb"version https://(git-lfs|hawser)",
        "a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself.",
    ),
    (
        rb"(?i)<(!doctype|html|head|body|\?xml|!--|title|h1|meta|error)",
        "an HTML or XML page, not the weights: the download failed or needs a login. " + _AGAIN,
    ),
    (rb"\x93NUMPY", "one .npy array, which has no name. Save named arrays with numpy.savez."),
    (rb"\x89HDF", "an HDF5 file, which embrax cannot read. Use the safetensors weights."),
    (rb"GGUF", "a GGUF file, which embrax cannot read. Use the safetensors weights."),
    (rb"\x1f\x8b\x08|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd", "a compressed archive. Unpack it first."),
)


def sniff(path: Path) -> Literal["safetensors", "zip", "pickle", "json"]:
    """The kind of a file that may hold weights. Any other file is an error that says what it is."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not path.is_file():
        raise RecordError(f"{path} is not a regular file. Name a file of weights.")
    with open(path, "rb") as file:
        head = file.read(512)
    if not head:
        raise RecordError(f"{path} is empty (0 bytes). Copy, download or save it again.")
    # A header's length may begin like any of the signatures below, but ends in zero bytes.
    if head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"):
        return "safetensors"
    if head[257:262] == b"ustar":
        raise RecordError(
            f"{path} is a tar archive. If PyTorch's oldest format, it cannot be read safely: load "
            "a copy that you trust in PyTorch, and save it again. Otherwise unpack it first."
        )
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if re.match(rb"\x80[\x02-\x05]", head):
        return "pickle"
    text = head.removeprefix(b"\xef\xbb\xbf")
    if text.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = text[2:].replace(b"\0", b"")
    for signature, what in _NOT_WEIGHTS:
        if re.match(signature, text.lstrip()):
            raise RecordError(f"{path} is {what}")
    if re.match(rb"\s*\{[^\0]{8}", text) or text.strip() == b"{}":
        return "json"
    if head[8:9] == b"{" and b"\0" in head[:8]:
        return "safetensors"
    raise RecordError(
        f"{path} is truncated, damaged or not a file of weights: it starts with {head[:32]!r}. "
        "embrax reads safetensors, .npz and PyTorch files, a model folder, or a shard index."
    )
