import pytest

from tests.browser import browser, open_page  # noqa: F401


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """The folder of a small byte-level tokenizer with a chat template."""
    from tests.train import tiny

    folder = tmp_path_factory.mktemp("tokenizer")
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)
