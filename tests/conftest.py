import gc
import logging
import os
from pathlib import Path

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


def pytest_collection_finish():
    """DeepSpeed collects garbage often, and each time would go through all that is imported."""
    gc.freeze()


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
