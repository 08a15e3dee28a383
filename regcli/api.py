"""`regcli.align`. The other jobs are named in `regcli` alone, which loads each on first use."""

from regcli.jobs.align import align

__all__ = ["align"]
