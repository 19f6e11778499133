import pytest

from tests.support.completions import CompletionServer
from tests.support.models import llama


@pytest.fixture
def serve(controller):
    """Starts a server, whose `job` is attached to the controller."""
    started = []

    def start(model=None, job=None, **options):
        started.append(server := CompletionServer(model or llama("transformers", layers=2), **options))
        server.job = controller.attach(server.model, job)
        return server

    yield start
    for server in started:
        server.close()
