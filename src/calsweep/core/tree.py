"""Ranks that add up their summaries through gloo, in the order of the ranks.

Short messages take one `allgather`. No collective can add summaries, so long ones are added along a
binomial tree, and the sum is broadcast. A failure travels as a summary does, so every rank learns
of it at the same step, and all can go on.
"""

from __future__ import annotations

import collections
import datetime
import functools
import math
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from calsweep.core import wire
from calsweep.core.errors import JobError, portable
from calsweep.core.fold import Part, added
from calsweep.core.lazy import Tensor, dist, torch
from calsweep.core.ranks import Ranks

_SLOT_BYTES = (
    4096  # of each rank in the `allgather`: its message's length, and the message if short
)
_LENGTH_BYTES = 8
_SECONDS_BETWEEN_LOOKS = 0.05


class CancelledError(Exception):
    """Another rank has failed."""


class _Message(NamedTuple):
    step: str
    part: Any = None
    error: Exception | None = None
    order: float = math.inf  # of several errors, the least is reported


class Tree(Ranks):
    def __init__(self, gloo: Any, timeout: datetime.timedelta, logins: Sequence[str] = ()) -> None:
        """Take over `gloo`, a process group that nothing else may use.

        `logins` are this rank's credentials, which it never sends. All must list theirs alike.
        """
        self._gloo, self.rank, self.size = gloo, gloo.rank(), gloo.size()
        self._timeout, self.logins = timeout, logins
        self.bytes_sent = 0
        # If a thread of gloo were the last to let go of a collective, it would need Python to free
        # the tensors. While Python exits, that aborts the process.
        self._latest: collections.deque[Any] = collections.deque(maxlen=4)
        self._agreed: Exception | None = None

    def total(self, part: Part | None, step: str, *, everywhere: bool = True) -> Part:
        return cast(Part, self._exchange(_Message(step, part), everywhere))

    def together(self, work: Callable[[], Part]) -> Part:
        try:
            result = work()
        except Exception as error:
            if error is not self._agreed and not self.is_broken:
                self._fail(error)
            raise
        except BaseException:  # after an interrupt, the ranks are no longer at the same step
            self.is_broken = True
            raise
        self.total(None, "the end of a job")
        return result

    def _fail(self, error: Exception) -> None:
        self._exchange(self._failure("", error))

    def _exchange(self, ours: _Message, everywhere: bool = True) -> Any:
        if short := self._all_if_short(ours):
            total = functools.reduce(self._joined, map(self._unpacked, short))
        else:
            total = self._along_the_tree(ours, everywhere)
        self._agreed = total.error
        if self._agreed:
            raise self._agreed
        return total.part if everywhere or not self.rank else None

    def _all_if_short(self, ours: _Message) -> list[bytearray]:
        """Gather every rank's message, or none if any is long."""
        buffers, room = wire.encode(ours, self.logins), _SLOT_BYTES - _LENGTH_BYTES
        length = sum(map(len, buffers))
        slot = length.to_bytes(_LENGTH_BYTES, "little") + b"".join(
            buffers if length <= room else []
        )
        slots = [bytearray(_SLOT_BYTES) for _ in range(self.size)]
        own, options = bytearray(slot.ljust(_SLOT_BYTES)), dist.distributed_c10d.AllgatherOptions()
        options.timeout = self._timeout
        self._wait(self._gloo.allgather, [list(map(_as_tensor, slots))], [_as_tensor(own)], options)
        self.bytes_sent += _SLOT_BYTES
        if any(int.from_bytes(slot[:_LENGTH_BYTES], "little") > room for slot in slots):
            return []
        return [slot[_LENGTH_BYTES:] for slot in slots]

    def _along_the_tree(self, message: _Message, everywhere: bool) -> _Message:
        lowest_bit = self.rank & -self.rank or self.size
        powers = (1 << power for power in range(self.size.bit_length()))
        for child in (
            self.rank + p for p in powers if p < lowest_bit and self.rank + p < self.size
        ):
            content = self._receive(self._gloo.recv, child, 0)
            try:
                message = self._joined(message, self._unpacked(content))
            except Exception as error:  # the others wait for this rank's part in the tree
                message = self._failure(message.step, error)
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, self._timeout
        if self.rank:
            self._send(message, self._gloo.send, self.rank - lowest_bit, 0)
            return self._unpacked(self._receive(self._gloo.broadcast, options))
        answer = message if everywhere else message._replace(part=None)
        self._send(answer, self._gloo.broadcast, options)
        return message

    def _joined(self, ours: _Message, theirs: _Message) -> _Message:
        if failed := [message for message in (ours, theirs) if message.error]:
            return min(failed, key=lambda message: message.order)
        try:
            if ours.step != theirs.step:
                complaint = f"The ranks are at different steps: {ours.step}, and {theirs.step}."
                way_out = "They need the same files, versions and kind of processor."
                raise JobError(f"{complaint} {way_out}")
            return _Message(ours.step, added(ours.part, theirs.part))
        except Exception as error:
            return self._failure(ours.step, error)

    def _failure(self, step: str, error: Exception) -> _Message:
        if isinstance(error, CancelledError):
            return _Message(step, None, JobError("Another rank has failed."))
        seen = f" (Seen by rank {self.rank}, on {socket.gethostname()}.)" if self.rank else ""
        return _Message(step, None, portable(error, seen), getattr(error, "row", -1))

    def _unpacked(self, content: bytearray) -> _Message:
        return cast(_Message, wire.decode(content, self.logins))

    def _send(self, message: _Message, operation: Callable[..., Any], *arguments: Any) -> None:
        content = bytearray().join(wire.encode(message, self.logins))
        self._wait(operation, [torch.tensor([len(content)], device="cpu")], *arguments)
        self._wait(operation, [_as_tensor(content)], *arguments)
        self.bytes_sent += len(content)

    def _receive(self, operation: Callable[..., Any], *arguments: Any) -> bytearray:
        size = torch.tensor([0], device="cpu")
        self._wait(operation, [size], *arguments)
        content = bytearray(int(size))
        self._wait(operation, [_as_tensor(content)], *arguments)
        return content

    def _wait(self, operation: Callable[..., Any], *arguments: Any) -> None:
        try:
            self._latest.append(operation(*arguments))
            self._latest[-1].wait(self._timeout)
        except RuntimeError as error:
            self._lose(str(error).splitlines()[0])

    def _lose(self, reason: str) -> None:
        self.is_broken = True
        raise JobError(
            f"Rank {self.rank} got no answer from another ({reason}). Every rank must call "
            "compute, unless it is given sync=False."
        ) from None


def _as_tensor(content: bytearray) -> Tensor:
    return torch.frombuffer(content, dtype=torch.uint8)


def meet(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> dist.Store:
    """Wait for all ranks, and give a part of the store that none has used before.

    A store outlives the ranks that torchrun restarts, and its agents do not agree on how often
    that was. So rank 0 draws a name, and each other rank sees that rank 0 has answered to it.
    """
    ours = uuid.uuid4().hex
    if not rank:
        store.set("name", ours)
        guests = [f"{ours}/{guest}" for guest in range(1, size)]
        store.wait(guests, timeout)
        for guest in store.multi_get(guests):
            store.set(guest.decode(), ours)
        return dist.PrefixStore(ours, store)
    deadline = time.monotonic() + timeout.total_seconds()
    while not store.check([ours]):
        if time.monotonic() > deadline:
            raise JobError(f"rank 0 has not answered in {timeout.total_seconds():g} seconds")
        if store.check(["name"]):
            store.set(f"{store.get('name').decode()}/{rank}", ours)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return dist.PrefixStore(store.get(ours).decode(), store)
