"""What a report says of a kernel's speed, for ranking schedules of a chip that is not here."""

from math import prod

from tilery.api.report import Report, matcher

_SPILL_COST = 4  # in instructions


def issue_cost(report: Report) -> float:
    """Instructions that the main loop issues for each multiply-add, or in all if it does none."""
    products = sum(count for name, count in report.main_loop.items() if matcher(report.instruction)(name))
    issued = sum(report.main_loop.values()) + _SPILL_COST * (report.spills or 0)
    return issued / (products * prod(report.shape) or 1)
