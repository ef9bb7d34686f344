import pytest

from tests.support.vllm_server import KEY, vllm_serve


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """`tiny_model` with other weights."""
    from tests.support.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="session")
def vllm_url(tiny_model, tmp_path_factory):
    """A `vllm serve` of `tiny_model`, whose key is in the variable SERVER_KEY."""
    log = tmp_path_factory.mktemp("serve") / "log"
    with pytest.MonkeyPatch.context() as patch, vllm_serve(tiny_model, log, "--max-num-seqs=8") as url:
        patch.setenv("SERVER_KEY", KEY)
        yield url
