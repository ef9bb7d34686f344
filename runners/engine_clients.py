"""A runner's clients of the run's models, and what each attempt's requests have met there."""

from weakref import WeakValueDictionary

from rollstream.cluster.handles import Directory
from rollstream.cluster.ids import ActorId
from rollstream.config import Config
from rollstream.engines.client import AttemptRequests, EngineClient
from rollstream.wire.leases import EngineCrash, Lease


class EngineClients(dict[str, EngineClient]):
    """The clients by model."""

    def __init__(self, runner: ActorId, directory: Directory, config: Config) -> None:
        caller, isolates = str(runner), runner.replica.quarantine
        super().__init__({name: EngineClient(caller, directory, config, name, isolates) for name in config.engines})
        self._requests: WeakValueDictionary[str, AttemptRequests] = WeakValueDictionary()

    def for_lease(self, lease: Lease) -> dict[str, EngineClient]:
        """Return the clients for one attempt."""
        requests = AttemptRequests(lease.isolated)
        self._requests[lease.token] = requests
        return {model: client.for_attempt(requests) for model, client in self.items()}

    def crashes(self) -> dict[str, EngineCrash]:
        """Return, by token, the deaths of engines that attempts are suspected of."""
        return {token: requests.crash for token, requests in self._requests.items() if requests.crash}
