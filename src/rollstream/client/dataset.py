"""A reader as a torch dataset."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from torch.utils.data import IterableDataset, get_worker_info

from rollstream.client.step import Step
from rollstream.errors import InputError


class StepReader(Protocol):
    """The part of `rollstream.Reader` that the dataset uses."""

    def steps(self, timeout: float | None) -> Iterator[Step]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class StepDataset(IterableDataset[Step]):
    """A reader's steps as a torch `IterableDataset`, which `Reader.dataset` returns.

    Each item is a whole `Step`, so use `DataLoader(dataset, batch_size=None)`. Iterating in a DataLoader worker raises
    InputError.
    """

    def __init__(self, reader: StepReader, timeout: float | None) -> None:
        self._reader, self._timeout = reader, timeout

    def __iter__(self) -> Iterator[Step]:
        if get_worker_info():
            raise InputError("a reader is one cursor and cannot be shared with DataLoader workers: use num_workers=0")
        return self._reader.steps(self._timeout)

    def state_dict(self) -> dict[str, Any]:
        """Return the reader's position, as `Reader.state_dict` does."""
        return self._reader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move the reader to a saved position, as `Reader.load_state_dict` does.

        Args:
            state: What `state_dict` returned.
        """
        self._reader.load_state_dict(state)
