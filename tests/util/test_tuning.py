"""Pausing the garbage collector in a user's process."""

import gc

import pytest

from rollstream.util.tuning import gc_paused


@pytest.fixture(autouse=True)
def _restore_collection():
    yield
    gc.enable()


@pytest.mark.parametrize("enabled", [True, False])
def test_a_pause_leaves_collection_as_it_was_even_after_an_error(enabled):
    gc.enable() if enabled else gc.disable()
    with pytest.raises(KeyError), gc_paused():
        raise KeyError(during := gc.isenabled())
    assert (during, gc.isenabled()) == (False, enabled)


def test_collection_stays_on_if_another_threads_pause_ends_as_this_one_starts(monkeypatch):
    def read_then_switch_threads():
        gc.enable()
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", read_then_switch_threads)
        with gc_paused():
            pass
    assert gc.isenabled()
