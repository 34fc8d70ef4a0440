"""Counts a session's calls by kind, has each kind recorded once or twice, and tells the daemon what came of that.

The daemon counts a recording and answers with rates. These go into the hello, so that any later daemon gets them too.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from time import monotonic, sleep
from typing import Any, Callable

from mfud import _batch, _cuda
from mfud._recorder import Recorder
from mfud.integrations import observer
from mfud.integrations.kinds import MOST_KINDS, Call, Counted, Kind, Kinds
from mfud.integrations.observer import Observer

_MOST_RECORDINGS, _MOST_ATTEMPTS = 16, 4
# One more recording shows whether the first was typical, which it is not where layers are dropped at random.
_SECOND_RECORDING_STEP = 100
# Beyond this size a recording ends with its micro-batch, not with its step.
_ENOUGH_BYTES = 8 << 20
_MOST_CALLS, _MOST_REPEATS = 1024, 2
_PATIENCE_STEPS = 8
_MOST_PILED = 64
_ANSWER_SECONDS, _LAST_ANSWER_SECONDS, _GREETING_SECONDS = 60.0, 20.0, 3.0
_OVERFLOW = {"name": "further models", "unrecorded": f"a rank may make at most {MOST_KINDS - 1} kinds of call"}


class Work:
    """`declared` holds the keywords of the tracker that the user gave."""

    def __init__(self, recorder: Recorder, declared: Mapping[str, Any]) -> None:
        self._recorder, self._link = recorder, recorder.link
        self._declared: dict[str, Any] = {
            key: recorder.hello[key] for key in ("model", "lora") if key in declared and key in recorder.hello
        }
        self._may_set_precision = "precision" not in declared
        self._kinds = Kinds()
        recorder.on_pause, recorder.on_poll = self._follow_pause, self._talk
        self._has_overflowed = self._has_news = self._step_was_slowed = self._has_failed_in_step = False
        self._is_understood = False
        """Whether a daemon has said that it takes recordings."""
        self._sees_training = False
        """Until then the calls in sight are only a part of the work, such as a teacher's beside a CUDA graph."""
        self._new_kinds: set[Kind] = set()
        self._unsettled: set[Kind] = set()
        """Kinds that were counted, and that the daemon cannot price until it hears of their recording."""
        self._amendments: dict[str, Any] = {}
        self._steps = self._recordings = 0
        self.observer: Observer | None = None
        self._calls: list[tuple[Kind, dict[str, Any]]] = []
        """Those of the recording under way."""
        self._unsent: list[dict[str, Any]] = []
        self._unanswered: dict[int, tuple[set[Kind], float]] = {}
        self._connection: Any = None
        """The one on which answers are awaited."""

    def begin_call(self, made: Call, fields: Mapping[str, Any]) -> Counted:
        """`fields` are the call's arguments."""
        totals, known_kinds = self._recorder.totals, len(self._kinds.all)
        self._sees_training |= made.trains
        kind = self._kinds.of(made, self._declared)
        self._has_news |= len(self._kinds.all) > known_kinds or (kind is None and not self._has_overflowed)
        self._has_overflowed |= kind is None
        counted = Counted(kind, made)
        values, event = _batch.copy(fields, counted.keys)
        totals.put_off(partial(counted.add_to, [values], self._recorder.sums), event)
        if kind and kind.first_step is None:
            self._new_kinds.add(kind)
        if kind and (self.observer or (kind.is_wanted and not (made.may_be_evaluation and kind.first_step is None))):
            call = {"kind": kind.id, "keys": made.fed.keys}
            totals.put_off(lambda: call.update(fed=counted.count([values])[0]), None)
            self._record(kind, call)
        return counted

    def repeat_call(self, counted: Counted, fields: Mapping[str, Any]) -> bool:
        """Counts a call just like one that has been through `begin_call`, unless it may have to be recorded."""
        kind, totals = counted.kind, self._recorder.totals
        if self.observer or kind is None or kind.is_wanted or kind.first_step is None:
            return False
        pile = self._recorder.sums.setdefault(counted, [])
        if len(pile) >= _MOST_PILED:
            return False
        if keys := counted.keys:
            values, event = _batch.copy(fields, keys)
            pile.append(values)
            if event is not None:
                totals.put_off(_nothing, event)
        else:
            pile.append({})
        return True

    def end_call(self) -> None:
        if self.observer:
            self.observer.end_call()
            self.observer.switch(on=self._recorder.is_counting)
            self.observer.check_caps()

    def _follow_pause(self) -> None:
        if self.observer:
            self.observer.switch(on=self._recorder.is_counting)

    def forget_calls(self) -> None:
        """Takes back the calls since the last step, as when they turn out to have begun an evaluation."""
        totals, step = self._recorder.totals, self._recorder.sums

        def forget() -> None:
            for key in [key for key in step if type(key) is not str]:
                del step[key]

        totals.in_order(forget)
        self._new_kinds.clear()

    def _record(self, kind: Kind, call: dict[str, Any]) -> None:
        if self.observer and self._is_complete_before(kind):
            self._finish_recording()
        if kind.is_wanted and not self.observer:
            self._begin_recording(kind)
        if not self.observer or self.observer.failure:
            return
        # Generation makes the same call hundreds of times.
        repeats = sum(each is kind for each, _ in self._calls[-_MOST_REPEATS:])
        if kind.described["cached"] and not kind.trains and repeats >= _MOST_REPEATS:
            self.observer.switch(on=False)
        elif len(self._calls) < _MOST_CALLS:
            self.observer.begin_call(len(self._calls))
            self._calls.append((kind, call))
        else:
            self.observer.fail(f"a recording may hold at most {_MOST_CALLS} calls")

    def _is_complete_before(self, kind: Kind) -> bool:
        """Whether a large recording holds a whole micro-batch, since this call begins the next."""
        assert self.observer
        first = next((each for each, _ in self._calls if each.trains), None)
        is_repeat = first is not None and kind.family == first.family
        return self.observer.has_seen_backward and is_repeat and self.observer.size > _ENOUGH_BYTES

    def _begin_recording(self, kind: Kind) -> None:
        if self._link.accepts("recording") is False:
            why: str | None = "the daemon takes no recordings"
        elif self._recordings >= _MOST_RECORDINGS:
            why = f"a rank makes at most {_MOST_RECORDINGS} recordings"
        else:
            why = observer.obstacle()
        if why:
            self._give_up(kind, why)
        elif self._link.connection and not (_cuda.capturing() or self._has_failed_in_step or self._recorder.trace):
            if not self._step_was_slowed:
                self._recorder.report()  # so that the slow step is an interval of its own
            self._recordings, self._step_was_slowed = self._recordings + 1, True
            self.observer, self._calls = Observer(), []
            if self.observer.failure:
                self._calls.append((kind, {}))

    def _finish_recording(self) -> None:
        assert self.observer
        recording, calls, self.observer, self._calls = self.observer, self._calls, None, []
        operators, kinds = recording.finish(), {kind for kind, _ in calls}
        self._sees_training |= recording.has_seen_backward
        if operators is None:
            self._has_failed_in_step = True
            return self._try_again(kinds, str(recording.failure))
        wanted = {kind for kind in kinds if kind.is_wanted}
        for kind in wanted:
            kind.is_wanted = False
        matrices = {kind.id: kind.matrices for kind in kinds}
        message = {"id": self._recordings, "calls": [call for _, call in calls], "matrices": matrices}
        # By then the counts of its calls have come from the device.
        self._recorder.totals.in_order(lambda: self._unsent.append({**message, "operators": operators}))
        self._unanswered[self._recordings] = (wanted, monotonic())

    def _try_again(self, kinds: set[Kind], why: str) -> None:
        for kind in kinds:
            kind.attempts, kind.last_failure = kind.attempts + 1, why
            kind.is_wanted = kind.attempts < _MOST_ATTEMPTS and not kind.described["recorded"]
            if not kind.is_wanted:
                self._give_up(kind, why)

    def _give_up(self, kind: Kind, why: str, for_good: bool = True) -> None:
        kind.is_wanted &= not for_good
        kind.do_without_recording(why)
        self._unsettled.discard(kind)
        self._has_news = True

    def step(self) -> None:
        """Ends a step, for the recorder too."""
        self._steps += 1
        if self.observer:
            self._finish_recording()
        if not self._sees_training:
            self.forget_calls()
        if self._new_kinds or self._unsettled:
            self._follow_new_kinds()
        if self._steps == _SECOND_RECORDING_STEP:
            for kind in self._kinds.all.values():
                kind.is_wanted |= len(kind.described["recorded"]) == 1
        was_slowed, self._step_was_slowed, self._has_failed_in_step = self._step_was_slowed, False, False
        if was_slowed:
            self._recorder.add("recorded_steps", 1)
            self._recorder.overhead = 0.0  # a recording is paid for once, and would hide what a step costs
        self._recorder.step()
        if was_slowed:
            self._recorder.report()
        if self._has_news or self._unanswered:
            self._recorder.poll()

    def _follow_new_kinds(self) -> None:
        while self._new_kinds:
            kind = self._new_kinds.pop()
            kind.first_step = self._steps
            if not kind.described["recorded"] and "unrecorded" not in kind.described:
                self._unsettled.add(kind)
        for kind in tuple(self._unsettled):
            if not self._link.connection:
                kind.first_step = self._steps  # a daemon that comes later is to wait for the recording too
            elif kind.is_wanted and self._steps - (kind.first_step or 0) >= _PATIENCE_STEPS:
                self._give_up(kind, "it has not been recorded yet", for_good=False)

    def _talk(self) -> None:
        """A new hello needs a new connection, which would lose the answers that are still to come on this one."""
        if not self._has_news and not self._unanswered:
            return
        link = self._link
        self._is_understood |= link.accepts("recording") is True
        if self._connection:
            is_late = any(monotonic() - sent > _ANSWER_SECONDS for _, sent in self._unanswered.values())
            if link.connection is not self._connection or is_late or link.accepts("recording") is False:
                self._stop_waiting("the daemon did not answer its recording")
        # Of two hellos that are under way at once, the daemon might read the older one last.
        if self._has_news and not self._connection and (link.accepts("recording") or not link.connection):
            self._publish()
        while self._unsent and not link.messages:
            if "counted" not in link.handlers:
                link.on_reply("counted", self._take_answer)
            self._connection = link.connection or True
            link.post("recording", self._unsent.pop(0))

    def _stop_waiting(self, why: str) -> None:
        for kinds, _ in self._unanswered.values():
            self._try_again(kinds, why)
        self._unanswered, self._unsent, self._connection = {}, [], None
        self._link.handlers.pop("counted", None)

    def _take_answer(self, answer: dict[str, Any]) -> None:
        for kind in self._unanswered.pop(answer["id"], ((), 0))[0]:
            if kind.id in answer["recorded"]:
                kind.described["recorded"].append(answer["recorded"][kind.id])
                self._unsettled.discard(kind)
                self._has_news = True
            else:
                self._give_up(kind, answer["unrecorded"].get(kind.id, "the daemon did not count it"))
        # Autocast inside a model does not show from outside.
        is_wide = self._recorder.hello.get("precision") in (None, "fp32", "tf32")
        if self._may_set_precision and is_wide and answer.get("precision") in ("bf16", "fp16"):
            self._amendments["precision"] = answer["precision"]
        if not self._unanswered:
            self._stop_waiting("")

    def _publish(self) -> None:
        calls = {kind.id: kind.described for kind in self._kinds.all.values()}
        self._recorder.amend_hello(
            calls={**calls, **({"others": _OVERFLOW} if self._has_overflowed else {})}, **self._amendments
        )
        self._has_news = False
        self._recorder.report()

    def close(self) -> None:
        """Training is over, so a wait for the last answers costs it nothing."""
        if self.observer:
            self.observer.fail("")
            self.observer = None
        deadline = monotonic() + _LAST_ANSWER_SECONDS
        self._talk_until(monotonic() + _GREETING_SECONDS, lambda: self._is_understood or not self._unanswered)
        if self._is_understood:  # a daemon that has never said a word is frozen, or too old
            self._talk_until(deadline, lambda: not self._unanswered)
        self._stop_waiting("the daemon did not answer its recording")
        for kind in tuple(self._unsettled):
            self._give_up(kind, kind.last_failure)
        # The older connection must stay open until the last hello is read, or the rank would show as lost.
        if self._is_understood or self._link.accepts("recording"):
            deadline = max(deadline, monotonic() + 1)
            self._talk_until(deadline, lambda: not self._has_news and self._link.accepts("recording") is not None)

    def _talk_until(self, deadline: float, is_done: Callable[[], bool]) -> None:
        while self._link.connection and not is_done() and monotonic() < deadline:
            self._recorder.poll()
            sleep(0.005)


def _nothing() -> None:
    """What follows it in the queue waits for its event."""
