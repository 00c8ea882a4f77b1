"""Ranks that add up their summaries through gloo, along a binomial tree.

A failure travels as a summary does, so every rank learns of it at the same step, and all can go on.
"""

from __future__ import annotations

import math
import pickle
import socket
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from calsweep.core.errors import JobError, portable
from calsweep.core.fold import Part, added
from calsweep.core.lazy import torch
from calsweep.core.ranks import Ranks


class CancelledError(Exception):
    """Another rank has failed."""


class _Message(NamedTuple):
    step: str
    part: Any = None
    error: Exception | None = None
    order: float = math.inf  # of several errors, the least is reported


class Tree(Ranks):
    def __init__(self, gloo: Any) -> None:
        """Take over `gloo`, a process group that nothing else may use."""
        self._gloo, self.rank, self.size = gloo, gloo.rank(), gloo.size()
        self.bytes_sent = 0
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
        self.total(None, "the end of a job")
        return result

    def _fail(self, error: Exception) -> None:
        self._exchange(self._failure("", error))

    def _exchange(self, message: _Message, everywhere: bool = True) -> Any:
        lowest_bit = self.rank & -self.rank or self.size
        powers = (1 << power for power in range(self.size.bit_length()))
        children = [self.rank + p for p in powers if p < lowest_bit and self.rank + p < self.size]
        for child in children:
            message = self._joined(message, pickle.loads(self._receive(child)))
        if self.rank:
            self._send(self._packed(message), self.rank - lowest_bit)
            answer = self._receive(self.rank - lowest_bit)
        else:
            answer = self._packed(message if everywhere else message._replace(part=None))
        for child in reversed(children):
            self._send(answer, child)
        _, part, self._agreed, _ = pickle.loads(answer) if self.rank else message
        if self._agreed:
            raise self._agreed
        return part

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

    def _packed(self, message: _Message) -> bytearray:
        return bytearray(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def _send(self, content: bytearray, peer: int) -> None:
        self._transfer(self._gloo.send, torch.tensor([len(content)]), peer)
        self._transfer(self._gloo.send, torch.frombuffer(content, dtype=torch.uint8), peer)
        self.bytes_sent += len(content)

    def _receive(self, peer: int) -> bytearray:
        size = torch.tensor([0])
        self._transfer(self._gloo.recv, size, peer)
        content = bytearray(int(size))
        self._transfer(self._gloo.recv, torch.frombuffer(content, dtype=torch.uint8), peer)
        return content

    def _transfer(self, operation: Callable[..., Any], tensor: torch.Tensor, peer: int) -> None:
        try:
            operation([tensor], peer, 0).wait()
        except RuntimeError as error:
            self.is_broken = True
            raise JobError(
                f"Rank {self.rank} got no answer from rank {peer} ({str(error).splitlines()[0]}). "
                "Every rank must call compute, unless it is given sync=False."
            ) from None
