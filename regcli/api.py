"""The Python entry points that run whole jobs."""

from regcli.jobs.align import align

__all__ = ["align"]
