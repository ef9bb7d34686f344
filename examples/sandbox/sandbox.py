"""An agent that keeps a ledger in a sandbox. The sandbox is a folder, so it is still there after its runner dies."""

import shutil
import tempfile
from pathlib import Path

import rollstream as rs


def folder_of(episode_id: str) -> Path:
    # With runners on several machines, this must be a place that all of them reach.
    return Path(tempfile.gettempdir()) / f"rollstream-sandbox-{episode_id}"


class Ledger:
    """The tools of one episode. A resumed episode has the same id, and so finds the entries that it had made."""

    def __init__(self, episode_id: str) -> None:
        self.file = folder_of(episode_id) / "ledger.txt"
        self.file.parent.mkdir(mode=0o700, exist_ok=True)
        self.file.touch()

    # A call that ran twice would count twice. If a crash interrupts one, the episode starts over in a new sandbox.
    @rs.recorded(once=True)
    def enter(self, amount: int) -> str:
        """Enter an amount in the ledger: positive for income, negative for an expense."""
        with self.file.open("a") as file:
            print(amount, file=file)
        return f"Entered {amount}."

    # This changes nothing, but a rerun must see the balance as it was then, and the file has gained entries since.
    @rs.recorded
    def balance(self) -> int:
        """Return the sum of the ledger's entries."""
        return sum(self.entries())

    def entries(self) -> list[int]:
        return [int(line) for line in self.file.read_text().split()]


async def solve(task: rs.Task, ctx: rs.Context) -> list[rs.Experience]:
    ledger = Ledger(ctx.episode_id)
    chat = ctx.chat(task.messages, tools=[ledger.enter, ledger.balance])
    for _ in range(8):
        reply = await chat.generate()
        if not reply.tool_calls:
            break
        await chat.run_tools(reply)
    return chat.experiences(reward=float(sorted(ledger.entries()) == sorted(task.data["entries"])))


def remove(episode_id: str) -> None:
    """Delete an episode's sandbox. Any runner may call this, and may call it twice, or before the folder was made."""
    if (folder := folder_of(episode_id)).exists():
        shutil.rmtree(folder)
