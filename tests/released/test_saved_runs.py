"""The folders that a release's `fit` left are taken up where they stopped."""

import json

import pytest
from safetensors.flax import load_file

import embrax as ex
from tests.released.folders import FITS, FORMATS, LAST_STEP, STOPPED_AT, fit
from tests.support import assert_close


@pytest.mark.sampled
@pytest.mark.parametrize("checkpoint_format", FORMATS)
@pytest.mark.parametrize("name", FITS)
def test_a_run_ends_as_it_would_have_in_that_release(folders, name, checkpoint_format):
    folder = folders / f"fit-{name}-{checkpoint_format}"
    before = (folder / "log").read_text()
    result, average = fit(folder, name, checkpoint_format, LAST_STEP)
    for model, kind in ((result.state.model, "final"), (average.model, "average")):
        expected = load_file(folders / f"fit-{name}.{kind}.safetensors")
        # That release gave the average the run's latest statistics. Now it averages those too.
        found = ex.params(model) if kind == "average" else ex.to_record(model)
        assert_close(dict(found), {name: expected[name] for name in found})
    assert result.history.steps("loss") == list(range(1, LAST_STEP + 1))
    log = (folder / "log").read_text()
    added = [json.loads(line) for line in log.removeprefix(before).splitlines()]
    assert [x["step"] for x in added if "loss" in x] == list(range(STOPPED_AT + 1, LAST_STEP + 1))
