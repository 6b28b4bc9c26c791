"""A checkpoint's header, brought up to today's version."""

import json
from typing import Any

from embrax.core.errors import NewerFormatError
from embrax.records.formats.safetensors import RUN_KEY
from embrax.records.source import Source
from embrax.train.checkpoint.tensors import REPLICAS, VERSION


def header_of(source: Source) -> dict[str, Any] | None:
    """`None` for a file that holds weights alone."""
    if RUN_KEY not in source.metadata:
        return None
    run: dict[str, Any] = json.loads(source.metadata[RUN_KEY])
    if run["version"] > VERSION:
        raise NewerFormatError(
            f"{source.label} has checkpoint version {run['version']}, which is newer than the "
            f"{VERSION} that this release reads. Upgrade embrax."
        )

    def under(prefix: str) -> dict[str, Any]:
        return {x.removeprefix(prefix): x for x in source.shapes if x.startswith(prefix)}

    if run["version"] == 1 and run["strategy"]:
        name, _, staleness = run["strategy"]
        queue = [{"": under(f"queue.{age}.")} for age in range(staleness)]
        arrays = under("strategy.") | ({"queue": queue} if queue else {})
        run["strategy"] = {"name": name, "keeps_replicas": bool(under(REPLICAS)), "arrays": arrays}
    if run["version"] < 3 and (notes := run["extra"]):
        # Such a run had no id, and nothing by which it could be told from another.
        memory, known = notes["memory"], {"step": run["step"], "first_batch": None}
        sums, rows = memory.pop("sums"), memory.pop("summed_rows")
        run["extra"] = known | notes | {"id": "", "serial": 0, "identity": None}
        run["extra"]["epoch_so_far"] = {name: total / rows for name, total in sums.items()}
    return run
