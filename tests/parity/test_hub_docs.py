import pytest

from tests.test_docs import PAGES, blocks, run

NEEDING_HUB = [page for page in PAGES if any(needs for _, needs in blocks(page))]


@pytest.mark.parametrize("page", NEEDING_HUB, ids=lambda page: page.stem)
def test_the_code_blocks_that_need_pytorch_or_a_download_run(page, tmp_path, monkeypatch, request):
    if "SmolLM2" in "".join(code for code, _ in blocks(page)):
        request.getfixturevalue("smollm2")
    monkeypatch.chdir(tmp_path)
    run(page, with_hub=True)
