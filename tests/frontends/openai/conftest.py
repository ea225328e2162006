import openai
import pytest


def connect(server, **options):
    options = {"api_key": "none", "max_retries": 0} | options
    return openai.OpenAI(base_url=f"{server.url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options)


@pytest.fixture
def tiny(tiny_server):
    with connect(tiny_server) as client:
        yield client


@pytest.fixture
def echo(echo_server):
    with connect(echo_server) as client:
        yield client
