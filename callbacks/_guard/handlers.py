"""Who gets each event."""

from collections.abc import Callable, Iterable
from typing import Any

from lit_guide.callbacks._guard.events import STEP_EVENTS, Listener

Handlers = list[tuple[Listener, Callable[..., Any]]]


class HandlerTable(dict[str, Handlers]):
    """The handlers of each event, worked out when it is first asked for.

    It is a dict because every step looks up seven events, most of which have no handler, and a
    function call costs microseconds once the model has emptied the CPU's caches.
    """

    def __init__(self, listeners: Callable[[], Iterable[Listener]]) -> None:
        super().__init__()
        self._listeners = listeners

    def __missing__(self, event: str) -> Handlers:
        self[event] = [
            (listener, getattr(listener, event))
            for listener in self._listeners()
            if getattr(type(listener), event) is not getattr(Listener, event)
        ]
        return self[event]


class UnprobedHandlers(dict[str, Handlers]):
    """The part of a `HandlerTable` that also applies to steps that aren't probed."""

    def __init__(self, table: HandlerTable) -> None:
        super().__init__()
        self._table = table

    def __missing__(self, event: str) -> Handlers:
        handlers = self._table[event]
        if event in STEP_EVENTS:
            handlers = [pair for pair in handlers if event in pair[0].every_step]
        self[event] = handlers
        return handlers
