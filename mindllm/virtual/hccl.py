"""HCCL between the cards of one server. A call holds its stream until its peers' streams reach theirs."""

import json
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindllm.virtual import collectives
from mindllm.virtual.card import Card, CardError, describe
from mindllm.virtual.kernels import Array

_REDUCTIONS = list(collectives.REDUCTIONS)  # by HCCL's numbers
_POLL_SECONDS = 0.5
_STILL_SECONDS = 5.0  # for which a card must do nothing to count as stuck: its host may have further threads
_CONNECT_SECONDS = range(120, 7201)


@dataclass(eq=False)
class Collective:
    card: Card
    name: str
    group: str
    size: int
    rank: int  # within the group
    detail: int  # the reduction, the root or the peer
    sent: Array | None
    received: Array | None
    parts: list[list[int]] | None  # the lengths of those sent and of those received, if they may differ
    done: threading.Event = field(default_factory=threading.Event)
    error: str | None = None

    @property
    def is_point_to_point(self) -> bool:
        return self.name in ("HcclSend", "HcclRecv")

    @property
    def members(self) -> set[int]:
        return {self.rank, self.detail} if self.is_point_to_point else set(range(self.size))

    @property
    def buffer(self) -> str:
        buffer = self.received if self.sent is None else self.sent
        return "" if buffer is None else f" of {describe(buffer)}"

    @property
    def kind(self) -> object:
        """What all members' calls must have in common."""
        if self.parts and self.sent is not None:
            return self.name, self.sent.dtype
        return self.buffer if self.is_point_to_point else (self.name, self.detail, self.buffer)


class Hccl:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: dict[str, dict[int, Card]] = defaultdict(dict)
        self._waiting: dict[tuple[str, str], dict[int, Collective]] = defaultdict(dict)

    def perform(self, card: Card, request: dict[str, Any]) -> str:
        """Answers with the group's size."""
        return str(self.exchange(card, request, *card.decode([request.get("sent"), request.get("received")])))

    def exchange(self, card: Card, request: dict[str, Any], sent: Array | None, received: Array | None) -> int:
        joins = request["call"] == "HcclCommInit"
        if joins and int(request["connect_timeout"]) not in _CONNECT_SECONDS:
            raise CardError(f"needs HCCL_CONNECT_TIMEOUT between 120 and 7200, not {request['connect_timeout']}")
        size = _ranks_in_table(request) if "table" in request else request["size"]
        call = Collective(
            card,
            request["call"],
            request["group"],
            size,
            request["rank"],
            request.get("detail", 0),
            sent,
            received,
            request.get("parts"),
        )
        if card.is_alone:
            if call.received is not None and card.is_computed(call.received):
                call.received[...] = _from_likes(call)
            return size
        key = call.group, request["turn"]
        with self._lock:
            self._groups[call.group][call.rank] = card
            self._waiting[key][call.rank] = call
            together = self._waiting.pop(key) if self._waiting[key].keys() >= call.members else None
        if together:
            _complete([together[rank] for rank in sorted(together)])
        else:
            self._wait(key, call, float(request["connect_timeout" if joins else "exec_timeout"]))
        if call.error:
            raise CardError(call.error)
        return size

    def _wait(self, key: tuple[str, str], call: Collective, timeout: float) -> None:
        deadline = time.monotonic() + (timeout or float("inf"))
        while not call.done.wait(_POLL_SECONDS):
            with self._lock:
                if key not in self._waiting:  # Its data is being moved.
                    continue
                stuck = self._deadlocked()
                if call.card in stuck:
                    self._give_up(stuck, "is in a deadlock")
                elif time.monotonic() > deadline or call.card.has_ended:
                    self._give_up({call.card}, f"timed out after {timeout:g} s")

    def _blocked(self) -> list[tuple[Collective, list[Card | None]]]:
        """Each waiting call, with the cards that it waits for. None stands for one that has not joined the group."""
        return [
            (call, [self._groups[call.group].get(rank) for rank in sorted(call.members - calls.keys())])
            for calls in self._waiting.values()
            for call in calls.values()
        ]

    def _deadlocked(self) -> set[Card]:
        """The cards that only wait, and only for one another or for ranks that have ended."""
        blocked, still = self._blocked(), time.monotonic() - _STILL_SECONDS
        cards = {card for group in self._groups.values() for card in group.values() if card.last_active < still}
        stuck = {card for card in cards if card.has_ended}
        stuck |= {call.card for call, _ in blocked if call.card.host_waits and not call.card.busy_streams} & cards
        while freed := {call.card for call, peers in blocked if not stuck.intersection(peers)} & stuck:
            stuck -= freed
        return stuck

    def _give_up(self, cards: set[Card], reason: str) -> None:
        report = "\n".join([f"{reason}:", *sorted(self._position(*entry) for entry in self._blocked())])
        for key, calls in list(self._waiting.items()):
            for call in [call for call in calls.values() if call.card in cards]:
                call.error = report
                calls.pop(call.rank).done.set()
            if not calls:
                del self._waiting[key]

    def _position(self, call: Collective, peers: list[Card | None]) -> str:
        group = tuple(card.rank for _, card in sorted(self._groups[call.group].items()))
        awaited = [
            "a rank that has not joined"
            if peer is None
            else f"rank {peer.rank}" + " (which has ended)" * peer.has_ended
            for peer in peers
        ]
        return f"  rank {call.card.rank} waits in {call.name}{call.buffer} over ranks {group}, for {', '.join(awaited)}"


def _complete(calls: list[Collective]) -> None:
    kinds = {call.kind for call in calls}
    error = None
    try:
        if len(kinds) > 1:
            raise ValueError("\n".join(f"  rank {call.card.rank} is in {call.name}{call.buffer}" for call in calls))
        for call, result in zip(calls, _results(calls), strict=True):
            if call.received is None:
                continue
            if call.name in ("HcclAllReduce", "HcclReduceScatter"):
                call.card.store(call.received, result)
            else:  # A copy cannot overflow, and MindSpore opens a pipeline's links by sending uninitialized memory.
                call.received[...] = result
    except Exception as cause:  # Every member must be let go.
        error = f"does not match its peers' calls:\n{cause}"
    for call in calls:
        call.error = error
        call.done.set()


def _from_likes(call: Collective) -> Any:
    """What a rank that is alone would get if its peers all sent the same as it does."""
    return 0 if call.sent is None or call.parts else _results([call] * call.size)[call.rank]


def _results(calls: list[Collective]) -> list[Any]:
    sent, detail = [call.sent for call in calls if call.sent is not None], calls[0].detail
    match calls[0].name:
        case "HcclAllReduce":
            return collectives.all_reduce(sent, _REDUCTIONS[detail])
        case "HcclReduceScatter":
            return collectives.reduce_scatter(sent, _REDUCTIONS[detail])
        case "HcclAllGather":
            return collectives.all_gather(sent)
        case "HcclAlltoAll":
            return collectives.all_to_all(sent)
        case "HcclAlltoAllV":
            return collectives.all_to_all_v(sent, *zip(*(call.parts or () for call in calls), strict=True))
        case "HcclBroadcast":
            return [sent[detail]] * len(calls)
    return [sent[0] if sent else None] * len(calls)  # a send and its receive, or a call that moves nothing


def _ranks_in_table(request: dict[str, Any]) -> int:
    """Refuses a rank table that does not give this rank the card that it runs on."""
    path = request["table"]
    try:
        table = json.loads(Path(path).read_bytes())
        entries = [device for server in table["server_list"] for device in server["device"]]
        cards = {int(entry["rank_id"]): int(entry["device_id"]) for entry in entries}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CardError(f"cannot read the rank table {path}: {error!r}") from error
    if table.get("status") != "completed" or sorted(cards) != list(range(len(entries))):
        raise CardError(f"needs a rank table whose status is completed, with each rank from 0 once; {path} is not")
    if cards.get(request["rank"]) != request["device"]:
        raise CardError(f"runs rank {request['rank']} on card {request['device']}, and {path} does not put it there")
    return len(cards)
