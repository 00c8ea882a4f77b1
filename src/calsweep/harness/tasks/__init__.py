"""Benchmarks for Inspect, which finds them as calsweep/evidence and calsweep/memory_loop."""

from calsweep.harness.tasks.evidence import evidence
from calsweep.harness.tasks.memory_loop import memory_loop

__all__ = ["evidence", "memory_loop"]
