"""verl's actor worker, with the methods that publish its weights to a run."""

from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.engine_workers import ActorRolloutRefWorker

from rollstream.client.connect import connect
from rollstream.client.publication import Publication
from rollstream.client.run import Run
from rollstream.config import Config
from rollstream.weights.publisher import Delivery


class PublishingWorker(ActorRolloutRefWorker):  # type: ignore[misc]
    """One rank of verl's actor. Rank 0 has a connection of its own to the run."""

    _run: Run | None = None
    _publication: Publication | None = None

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)  # type: ignore[untyped-decorator]
    def publish_weights(self, config: Config, step: int, how: Delivery) -> None:
        """Send the weights, once the engines have loaded the earlier ones, and return without waiting for these."""
        # Each tensor is gathered by a collective, so every rank goes through them all.
        tensors, _ = self.actor.engine.get_per_tensor_param()
        weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors if self.rank == 0}
        if self.rank == 0:
            self.wait_for_engines()
            self._run = self._run or connect(config)
            self._publication = self._run.publish_weights(weights, step=step, wait=False, **how)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)  # type: ignore[untyped-decorator]
    def wait_for_engines(self) -> None:
        """Wait until the engines have loaded the last publication. Raises if they have refused it."""
        if self._publication:
            self._publication.wait()
