"""Synthetic traffic: a workload file describes it, and `generate` makes the trace."""

from tracekit.workloads.generator import generate
from tracekit.workloads.load import PRESETS, preset_text

__all__ = ["PRESETS", "generate", "preset_text"]
