"""Follows the calls of a model's sublayers, and can go back to repeat one that is under way.

Going back is what makes the search cheap: to try another order of a weight, only the smallest
sublayer that has used the weight is run again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import paddle

from ..inputs import Inputs
from ..paddle_calls import FetchWeight, watching_calls
from ..paddle_model import PaddleModel
from .snapshots import Snapshot

WHOLE_MODEL = "the model"
"""The outermost call has this path."""


class CallName(NamedTuple):
    """A name identifies a call, and is the same at every tensor-parallel degree."""

    path: str
    earlier_call_count: int
    """This counts the earlier calls of the same sublayer."""


@dataclass(frozen=True, eq=False)
class Call:
    name: CallName
    sublayer: Any
    start_time: int
    """Time is counted in calls that have started."""


OnCallEnd = Callable[[Call, Any], None]
"""This is given a call and its output."""


class Replay(NamedTuple):
    """A replay runs a call again, and reports the end of that call and of each nested call."""

    run: Callable[[Inputs, OnCallEnd], None]
    inputs: Inputs
    """These are the call's original inputs."""


class _GoBack(BaseException):
    """This unwinds the stack up to a call. It is no Exception, which a model might catch."""

    def __init__(self, call: Call, work: Callable[[Replay], None]) -> None:
        self.call = call
        self.work = work


class CallFollower:
    """A follower runs a model once, and reports the end of each call."""

    def __init__(self, model: PaddleModel, fetch_weight: FetchWeight) -> None:
        self._model = model
        self._fetch_weight = fetch_weight
        self._on_call_end: OnCallEnd = lambda call, output: None
        self._running_calls: list[Call] = []
        self._started_paths: list[str] = []
        self._call_counts: Counter[str] = Counter()

    @property
    def time(self) -> int:
        return len(self._started_paths)

    def run_model(self, inputs: Inputs, on_call_end: OnCallEnd) -> None:
        def run_forward(*arguments: Any, **keywords: Any) -> Any:
            return self._model.run_forward(Inputs(list(arguments), keywords))

        self._on_call_end = on_call_end
        tensors = inputs.convert_arrays(paddle.to_tensor)
        # This streams the weights. The outputs are taken here, where a call can also be repeated.
        streaming = watching_calls(self._model, lambda path, output: None, self._fetch_weight)
        with streaming, self._following_sublayers():
            self._run_call(WHOLE_MODEL, None, run_forward, tensors)

    def go_back(self, time: int, work: Callable[[Replay], None]) -> NoReturn:
        """Abandons the innermost running call that started before `time`.

        `work` may then replay that call as often as it likes. After that, the call starts anew.
        """
        calls = [call for call in self._running_calls if call.start_time < time]
        raise _GoBack(calls[-1], work)

    def find_first_entry_time(self, time: int) -> int:
        """Moves `time` back to the outermost of the running calls that were entered just before it.

        For example, if a layer starts by calling its embedding, a time in the embedding becomes a
        time in the layer.
        """
        start_times = {call.start_time for call in self._running_calls}
        while time - 1 in start_times and time - 2 in start_times:
            time -= 1
        return time

    @contextmanager
    def _following_sublayers(self) -> Iterator[None]:
        path_by_id = {id(sublayer): path for path, sublayer in self._model.list_sublayers()}
        plain_call = paddle.nn.Layer.__call__

        def call(sublayer: Any, *arguments: Any, **keywords: Any) -> Any:
            if id(sublayer) not in path_by_id:
                return plain_call(sublayer, *arguments, **keywords)
            inputs = Inputs(list(arguments), keywords)
            function = partial(plain_call, sublayer)
            return self._run_call(path_by_id[id(sublayer)], sublayer, function, inputs)

        paddle.nn.Layer.__call__ = call
        try:
            yield
        finally:
            paddle.nn.Layer.__call__ = plain_call

    def _run_call(self, path: str, sublayer: Any, function: Any, inputs: Inputs) -> Any:
        call = Call(CallName(path, self._call_counts[path]), sublayer, self.time)
        snapshot = Snapshot(inputs)

        def run_again(new_inputs: Inputs, on_call_end: OnCallEnd) -> None:
            usual_on_call_end = self._on_call_end
            self._on_call_end = on_call_end
            snapshot.restore()
            try:
                self._start_call(call, function, new_inputs)
            finally:
                self._on_call_end = usual_on_call_end

        self._running_calls.append(call)
        try:
            while True:
                try:
                    return self._start_call(call, function, inputs)
                except _GoBack as request:
                    if request.call is not call:
                        raise
                    work = request.work
                _do_work(work, Replay(run_again, inputs), call)
                snapshot.restore()
        finally:
            self._running_calls.pop()

    def _start_call(self, call: Call, function: Any, inputs: Inputs) -> Any:
        while self.time > call.start_time:  # This forgets the calls of an earlier attempt.
            self._call_counts[self._started_paths.pop()] -= 1
        self._started_paths.append(call.name.path)
        self._call_counts[call.name.path] += 1
        output = function(*inputs.arguments, **inputs.keywords)
        self._on_call_end(call, output)
        return output


def _do_work(work: Callable[[Replay], None], replay: Replay, call: Call) -> None:
    """Runs `work`. If `work` goes back to the same call, it runs the newly requested work too."""
    try:
        work(replay)
    except _GoBack as request:
        if request.call is not call:
            raise
        _do_work(request.work, replay, call)
