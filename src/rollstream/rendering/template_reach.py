"""Works out from a chat template's source which earlier messages can affect the text after a reply.

Rendering takes time for each message, so a long episode's bridges are rendered from only those messages. That is exact
if the template has one loop over the messages, carries no state through it, and looks only at the first few messages
and at each one's neighbours. This module accepts only the syntax for which that is sure. Any other template, such as
one that numbers its turns or has a `namespace`, is given the whole conversation.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import nodes
from jinja2.nodes import Add, Compare, Const, Filter, Getattr, Getitem, Name, Node, Operand, Slice, Sub

from rollstream.wire import Message

_STATEFUL = {"namespace", "cycler", "joiner", "self"}
"""The names through which state can pass between iterations. The sandbox lets no template change a list or a dict."""
_LAZY = {"batch", "items", "map", "reject", "rejectattr", "reverse", "select", "selectattr", "slice", "unique"}
"""The filters that return an iterator. One that is kept in a variable is state too, since reading it advances it."""
_POSITION = Getattr(Name("loop", "load"), "index0", "load")


@dataclass(frozen=True)
class Reach:
    """The messages before a reply that a template may read while it writes that reply and what follows."""

    first: int
    """How many it may read at the start of the conversation."""
    previous: int
    """How many it may read just before the reply."""

    def unread(self, messages: Sequence[Message], replied: int) -> range:
        """Return indices of messages that cannot affect the text after the reply at index `replied`.

        The range runs from one reply to another, and is empty if it would part a call from its results.
        """
        start, counted, stop = 0, 0, replied - self.previous
        while stop > 0 and messages[stop]["role"] != "assistant":
            stop -= 1
        while start < stop and (counted < self.first or messages[start]["role"] != "assistant"):
            # Results do not count, since several may reach the template as one message.
            counted += messages[start]["role"] != "tool"
            start += 1
        return range(start, stop) if start < stop and _links_alone(messages[stop:]) else range(0)


def _links_alone(messages: Sequence[Message]) -> bool:
    """Return whether `link_results` needs no earlier messages for these, to number a call or to find a result's."""
    if any("id" not in call for message in messages for call in message.get("tool_calls", ())):
        return False
    linked = (message for message in messages if "tool_calls" in message or message["role"] == "tool")
    return next(("tool_calls" in message for message in linked), True)


def reach_of(template: nodes.Template) -> Reach | None:
    """Return a template's reach, or None if any earlier message might affect the text after a reply."""
    check = _LocalityCheck(template)
    return Reach(check.first, check.previous) if check.is_local(template) and check.loops == 1 else None


class _LocalityCheck:
    """Checks every use of the list of messages, and of the `loop` that runs over it."""

    def __init__(self, template: nodes.Template) -> None:
        self.first, self.previous, self.loops = 1, 0, 0
        self._lists = {"messages"}
        """The variables that may hold the messages, or all of them but the first few."""
        self._looped = ""
        assignments = list(template.find_all(nodes.Assign))
        for _ in assignments:
            self._lists |= {a.target.name for a in assignments if isinstance(a.target, Name) and self._is_list(a.node)}

    def _is_list(self, node: Node) -> bool:
        match node:
            case Name(name=name) | Getitem(node=Name(name=name), arg=Slice(start=Const(value=1), stop=None, step=None)):
                return name in self._lists
        return False

    def is_local(self, node: Node, top: bool = True, loop: bool = False) -> bool:
        """Return whether a node has only accepted syntax.

        `top` says that only `if`s enclose the node, and `loop` that `loop` may be the loop over the messages there.
        """
        match node:
            case nodes.Assign(target=Name(), node=value) if top and self._is_list(value):
                self.first += isinstance(value, Getitem)
                return True
            case nodes.Assign() | nodes.AssignBlock() if top and any(f.name in _LAZY for f in node.find_all(Filter)):
                return False
            case nodes.For(iter=source, else_=[], test=None, recursive=False) if top and self._is_list(source):
                self.first += isinstance(source, Getitem)
                self.loops, self._looped = self.loops + 1, source.name if isinstance(source, Name) else ""
                return all(self.is_local(child, False, True) for child in node.body)
            case nodes.For():
                outer = node.iter_child_nodes(exclude=("body",))
                return all(self.is_local(child, False, loop) for child in outer) and all(
                    self.is_local(child, False, False) for child in node.body
                )
            case Getitem(node=Name(name=name), arg=Const(value=int(index))) if name in self._lists and index >= 0:
                self.first += index
                return True
            case Compare(expr=Filter(node=Name(name=name), name="length"), ops=[Operand(expr=Const(value=0 | 1))]):
                return name != "loop"
            case Getattr(node=Name(name="loop"), attr="first" | "last"):
                return True
            case Compare(expr=position, ops=[Operand(expr=Const(value=0))]) if position == _POSITION:
                return True
            case _ if loop and self._is_neighbour(node):
                # The message before the reply may write the reply as its neighbour, and then its other neighbour.
                self.previous = 2
                return True
            case Name(name=name):
                return name not in self._lists and name not in _STATEFUL and not (loop and name == "loop")
            case nodes.Break():
                return not loop
        top = top and isinstance(node, nodes.Template | nodes.If)
        return all(self.is_local(child, top, loop) for child in node.iter_child_nodes())

    def _is_neighbour(self, node: Node) -> bool:
        match node:
            case Getattr(node=Name(name="loop"), attr="previtem" | "nextitem"):
                return True
            case Getitem(node=Name(name=name), arg=Add() | Sub() as index) if name == self._looped:
                return bool(index.left == _POSITION and index.right == Const(1))
        return False
