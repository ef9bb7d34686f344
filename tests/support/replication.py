"""A real Redis primary and replica behind one address, which moves at a failover as a managed service's does."""

import socket
from contextlib import ExitStack

from rollstream.drill.proxy import Proxy
from tests.support.servers import RedisServer
from tests.support.waiting import until


class _Node(RedisServer):
    """A server that also listens on a port of loopback, since replication needs TCP."""

    def __init__(self):
        super().__init__(durable=False)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._command += ["--port", str(self.port), "--bind", "127.0.0.1", "--repl-diskless-sync-delay", "0"]

    def call(self, *command):
        with self.client() as client:
            return client.execute_command(*command)

    def replication(self):
        with self.client() as client:
            return client.info("replication")


class ReplicatedRedis:
    """A context manager that runs the pair. Clients use `url`. Replication goes through a proxy too, so it can stop."""

    def __enter__(self):
        with ExitStack() as exits:
            self.primary, self.replica = exits.enter_context(_Node()), exits.enter_context(_Node())
            self._endpoint = exits.enter_context(Proxy(0, self.primary.port))
            self._link = exits.enter_context(Proxy(0, self.primary.port))
            self.url = self._endpoint.url
            self._replicate()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    def stop_replication(self):
        """Let the replica catch up, and keep every later write from it."""
        self._catch_up()
        self._link.dropping = True

    def switch_over(self):
        """Fail over as planned. The old primary becomes the replica, and keeps the connections that it has."""
        self.primary.call("FAILOVER")
        until(lambda: self.primary.replication()["master_failover_state"] == "no-failover")
        assert self.primary.replication()["role"] == "slave"
        self._move_address()
        self._replicate()

    def crash(self):
        """Kill the primary and promote the replica. The old primary starts again, empty, as its replica."""
        self.primary.kill()
        self.replica.call("REPLICAOF", "NO", "ONE")
        self._move_address()
        self.replica.start()
        self._replicate()

    def _move_address(self):
        self.primary, self.replica = self.replica, self.primary
        self._endpoint.server = self._link.server = self.primary.port

    def _replicate(self):
        self._link.dropping = False
        self.replica.call("REPLICAOF", "127.0.0.1", self._link.address)
        self._catch_up()

    def _catch_up(self):
        offset = self.primary.replication()["master_repl_offset"]

        def caught_up():
            state = self.replica.replication()
            return state["master_link_status"] == "up" and state["slave_repl_offset"] >= offset

        until(caught_up)
        until(lambda: self.primary.replication().get("slave0", {}).get("state") == "online")
