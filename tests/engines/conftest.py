"""Fixtures for the engine tests: a second tiny model, and a `vllm serve` process."""

import pytest

from tests.support.vllm_server import KEY, reset, vllm_serve


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """Return the folder of a model like `tiny_model`, with other weights."""
    from tests.support.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="session")
def vllm_server(tiny_model, tmp_path_factory):
    log = tmp_path_factory.mktemp("serve") / "log"
    with pytest.MonkeyPatch.context() as patch, vllm_serve(tiny_model, log, "--max-num-seqs=8") as url:
        patch.setenv("SERVER_KEY", KEY)
        yield url


@pytest.fixture(scope="module")
def vllm_url(vllm_server, tiny_model):
    """Return the URL of a `vllm serve` with the weights of `tiny_model`. Its key is in the variable SERVER_KEY."""
    reset(vllm_server, tiny_model)
    return vllm_server
