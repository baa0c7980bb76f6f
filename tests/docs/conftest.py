import pytest

SEARCH = '<tool_call>{"name": "search", "arguments": {"query": "key"}}</tool_call>'
# The tiny model says these often, so that the examples' rewards vary and there is something to learn.
WORDS = [" Boston", " Cairo", " Dublin", " Lima", " Toronto", " 8", " Nile", SEARCH]


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    from tests import tiny

    return tiny.save_agent(tmp_path_factory.mktemp("talker"), words=WORDS)
