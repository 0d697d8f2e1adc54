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

    def __init__(self, listeners: Callable[[], Iterable[Listener]], is_probed: bool) -> None:
        super().__init__()
        self._listeners = listeners
        self._is_probed = is_probed

    def __missing__(self, event: str) -> Handlers:
        is_for_all = self._is_probed or event not in STEP_EVENTS
        self[event] = [
            (listener, getattr(listener, event))
            for listener in self._listeners()
            if getattr(type(listener), event) is not getattr(Listener, event)
            and (is_for_all or event in listener.every_step)
        ]
        return self[event]
