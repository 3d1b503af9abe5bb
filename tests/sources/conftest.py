import pytest

from prefdata.recognition import survey
from prefdata.support.keywords import in_a_command


@pytest.fixture
def warnings(monkeypatch):
    """What reading warns of, whatever an earlier command did to the log's handlers."""
    said = []
    monkeypatch.setattr(survey.logger, "warning", lambda text, *parts: said.append(text % parts))
    return said


@pytest.fixture(autouse=True)
def flags():
    """Messages name flags here, as in a command, since these tests follow what is offered."""
    with in_a_command():
        yield
