import pytest
from bs4 import BeautifulSoup

from agentaudit.api.app import create_app


@pytest.fixture
def web(engine):
    app = create_app()
    yield app.test_client()
    app.extensions["agentaudit"].engine.dispose()


@pytest.fixture
def visit(web):
    """Get a page, check its status, and parse it. `html` is its text as sent."""

    def visit(path, status=200, **options):
        response = web.get(path, **options)
        assert response.status_code == status
        page = BeautifulSoup(response.text, "html.parser")
        page.html = response.text
        return page

    return visit


@pytest.fixture
def show(store, visit):
    """Store an event, and give its page."""
    return lambda event, **options: visit(f"/audit/{store(event)[0]}/", **options)
