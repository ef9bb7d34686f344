"""Messages that experiences can share, since they refuse every change, and the copies of them that do not."""

from typing import Any, NoReturn


def editable(value: Any) -> Any:
    """Copy the dicts and lists in a value. Text is immutable, and stays shared."""
    return _copy(value, dict, list)


def read_only(value: Any) -> Any:
    """Return a copy of a value whose dicts and lists cannot be changed."""
    return _copy(value, SharedDict, SharedList)


def _copy(value: Any, as_dict: type, as_list: type) -> Any:
    if isinstance(value, dict):
        return as_dict({key: v if type(v) is str else _copy(v, as_dict, as_list) for key, v in value.items()})
    if isinstance(value, list):
        return as_list([_copy(item, as_dict, as_list) for item in value])
    return value


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("other experiences share this message: get it from `experience.messages` to change it")


class SharedDict(dict[str, Any]):
    """A message, or a dict in one, that cannot be changed. Its copies can."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedDict, (dict(self),)

    def __copy__(self) -> dict[str, Any]:
        return dict(self)

    def __deepcopy__(self, _: object) -> Any:
        return editable(self)


class SharedList(list[Any]):
    """A list in a message that cannot be changed. Its copies can."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedList, (list(self),)

    def __copy__(self) -> list[Any]:
        return list(self)

    def __deepcopy__(self, _: object) -> Any:
        return editable(self)
