"""A run's status as Prometheus metrics. The counts are kept in Redis, so one endpoint covers every process."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollstream.monitoring.data_quality import KINDS
from rollstream.monitoring.diagnosis import STATES
from rollstream.monitoring.status import RunStatus

_RECOVERY = {
    "tokens_resumed": "Tokens that were not generated again after a crash.",
    "tokens_redone": "Journalled tokens that a resumed sample could not use.",
    "episodes_diverged": "Samples whose rerun departed from their journal.",
    "episodes_restarted": "Times that a sample started over, because its recorded steps could not be resumed.",
}


def exposition(run: RunStatus) -> bytes:
    """Render a run's status in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_Snapshot(run))
    return generate_latest(registry)


class _Snapshot(Collector):
    """A collector that reports one snapshot of a run's status."""

    def __init__(self, run: RunStatus) -> None:
        self._run = run

    def collect(self) -> Iterator[Metric]:
        run, gauge, counter = self._run, self._gauge, self._counter
        actor_stats = {"runner": run["runners"], "engine": run["engines"]}
        pending = {state: run[state] for state in ("queued", "running", "scoring")}
        held = run["bytes"] + run["journal_bytes"] + run["other_bytes"]
        waits = [task["seconds"] or 0 for task in run["oldest"]]

        yield gauge("state", "1 for the state that the run is in.", {s: s == run["state"] for s in STATES}, "state")
        warned = {warning["kind"] for warning in run["warnings"]}
        yield gauge(
            "warning", "1 for each way in which the latest data is bad.", {k: k in warned for k in KINDS}, "kind"
        )
        yield counter("tasks_submitted", "Tasks accepted.", run["submitted"])
        yield gauge("tasks_pending", "Tasks without an outcome.", pending, "state")
        # Dead tasks have a gauge of their own, since a retry lowers their number and a counter may only rise.
        yield gauge("tasks_dead", "Tasks that are dead now.", run["outcomes"]["dead"])
        final = {name: count for name, count in run["outcomes"].items() if name != "dead"}
        yield counter("tasks_finished", "Tasks with a final outcome.", final, "outcome")
        yield counter("samples", "Samples of the tasks that have an outcome.", run["samples"], "outcome")
        yield counter("response_tokens", "Response tokens of those samples.", run["tokens"], "outcome")
        for name, text in _RECOVERY.items():
            yield counter(name, text, run["recovery"][name])
        yield gauge("reward_mean", "Mean reward of the training samples so far.", run["mean_reward"])
        yield gauge("oldest_task_seconds", "How long the oldest admitted task has taken.", max(waits, default=0))
        yield counter("steps_ready", "Steps whose groups are complete.", run["sealed"])
        yield gauge(
            "steps_acknowledged", "The last step that the trainer acknowledged.", run["trainer"] and run["acked"]
        )
        step_age = run["trainer"] and (run["trainer"]["oldest_seconds"] or 0)
        yield gauge("oldest_step_seconds", "How long the oldest unacknowledged step has been ready.", step_age)
        yield gauge("weights_version", "The latest version of the weights.", run["version"])
        yield gauge("weights_step", "The trainer's step of the weights that every engine has.", run["weights_step"])
        yield gauge("held_bytes", "Bytes of the run in Redis.", held)
        yield gauge("journal_bytes", "Those of them in the journals of running samples.", run["journal_bytes"])
        yield gauge("held_bytes_limit", "The bytes at which admission pauses.", run["max_bytes"])
        yield gauge("unarchived_records", "Records that the archive lacks.", run["position"] - run["archived"])
        up = Counter(dict.fromkeys(("scheduler", "pipeline", *actor_stats), 0))
        up.update(process["role"] for process in run["processes"] if process["state"] == "up")
        yield gauge("processes_up", "Healthy processes.", up, "role")
        loads = {role: stats["in_flight"] for role, stats in actor_stats.items()}
        yield gauge("in_flight", "Samples on the runners, and requests in the engines.", loads, "role")
        restarts = {role: stats["restarts"] for role, stats in actor_stats.items()}
        yield gauge("restarts", "Replacements so far of the present runners and engines.", restarts, "role")

    def _gauge(self, name: str, text: str, value: float | Mapping[str, float] | None, label: str = "") -> Metric:
        return self._family(GaugeMetricFamily, name, text, value, label)

    def _counter(self, name: str, text: str, value: float | Mapping[str, float] | None, label: str = "") -> Metric:
        return self._family(CounterMetricFamily, name, text, value, label)

    def _family(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        text: str,
        value: float | Mapping[str, float] | None,
        label: str,
    ) -> Metric:
        """Build a metric. A mapping gives one sample for each value of `label`, and None gives no sample."""
        family = kind(f"rollstream_{name}", text, labels=["run", label] if label else ["run"])
        if isinstance(value, Mapping):
            for key, number in value.items():
                family.add_metric([self._run["name"], key], number)
        elif value is not None:
            family.add_metric([self._run["name"]], value)
        return family
