import functools
import gc
import logging
import os
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if not os.environ.get("PREFDATA_TESTS_GPU"):  # The other tests hold for fp32 on a CPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# A file's tests share a worker, and so their fixtures. The longest start first.
LONGEST = ("test_testbed", "test_engine", "test_recipes", "test_docs", "test_recovery")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)


def pytest_collection_finish():
    """DeepSpeed collects garbage often, and each time would go through all that is imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def ask_the_hub_once():
    """Each `tokenize` asks whether its tokenizer has changed. These do not, while the tests run."""
    from prefdata.tokens import tokenizer

    ask, once = tokenizer._state, functools.cache(tokenizer._state)

    def state(name, revision):
        is_public = name.startswith(("HuggingFaceTB/", "EleutherAI/", "gpt2"))
        return (once if is_public and not Path(name).is_dir() else ask)(name, revision)

    with mock.patch.object(tokenizer, "_state", state):
        yield


@pytest.fixture(scope="session")
def real_data():
    """Public data sets, which their licences keep out of this repository."""
    named = os.environ.get("PREFDATA_TEST_DATA")
    folder = (Path(__file__).parents[1] / (named or "../shared/data")).resolve()
    if not folder.is_dir():
        (pytest.fail if named else pytest.skip)(f"no data sets at {folder}: see CONTRIBUTING.md")
    return folder


@pytest.fixture(scope="session")
def toy_tokenizer(tmp_path_factory):
    """The folder of a small byte-level tokenizer with a ChatML template."""
    from tests.support import save_toy_tokenizer

    return save_toy_tokenizer(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def warned(monkeypatch):
    """Every warning of ours, whichever handlers an earlier command has set up."""
    seen, plain = [], logging.Logger.warning

    def warning(logger, text, *values, **options):
        if logger.name.startswith("prefdata"):
            seen.append(text % values if values else text)
        plain(logger, text, *values, **options)

    monkeypatch.setattr(logging.Logger, "warning", warning)
    return seen


@pytest.fixture
def small_tasks(monkeypatch):
    """Divide even a small input into several pieces and buckets."""
    monkeypatch.setenv("PREFDATA_TASK_BYTES", "20000")


@pytest.fixture
def several_tasks(monkeypatch):
    """As `small_tasks`, for inputs of several hundred rows or more. Time grows as tasks squared."""
    monkeypatch.setenv("PREFDATA_TASK_BYTES", "120000")
