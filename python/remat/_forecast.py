"""What would fit, and at what cost."""

from remat import _C, _host
from remat._budget import HostSize, Size, bytes_in, host_bytes_in

_ROWS = 6


class Forecast:
    """A recorded step. Each question replays it on the engine, with no kernels. It prints as a table of budgets.

    A slowdown is the step's time over its time with no budget. It counts the device's work, and its waits for the link.
    That has the speed of the device's own copies, or 25 GB/s each way if there have been none.
    """

    def __init__(self, recorded: _C.Forecast, device: str) -> None:
        self._link_gb_per_s = _C.link_gb_per_s(device)
        self._by_host_budget = {0: recorded.with_host_budget(0, self._link_gb_per_s)}
        self._automatic_host_bytes = _host.automatic_budget(device)
        self._usual_host_bytes = _C.host_budget_bytes(device) or self._automatic_host_bytes
        # The engine does not see cuBLAS's workspaces, nor tensors that are older than the budget.
        self._outside_bytes = _C.outside_bytes(device)

    def _with(self, host: HostSize) -> _C.Forecast:
        wanted = host_bytes_in(host)
        count = self._automatic_host_bytes if wanted == "auto" else wanted
        if count not in self._by_host_budget:
            self._by_host_budget[count] = self._by_host_budget[0].with_host_budget(count, self._link_gb_per_s)
        return self._by_host_budget[count]

    @property
    def peak_bytes(self) -> int:
        """With no budget."""
        return self._outside_bytes + self._with(None).peak_bytes()

    def smallest_budget(self, *, host: HostSize = None) -> int:
        return self._outside_bytes + self._with(host).smallest_budget()

    def slowdown(self, budget: Size, *, host: HostSize = None) -> float | None:
        """None if the step does not fit."""
        return self._slowdown(bytes_in(budget) or self.peak_bytes, host)

    def _slowdown(self, budget_bytes: int, host: HostSize) -> float | None:
        room = budget_bytes - self._outside_bytes
        return self._with(host).slowdown(room) if room > 0 else None

    def _budgets(self, smallest: int, smallest_with_host: int) -> list[int]:
        """Evenly spaced down to each of the two, with the margin that a real run needs."""
        budgets = {self.peak_bytes}
        upper = self.peak_bytes
        for lowest, count in ((smallest, _ROWS - 2), (smallest_with_host, 2)):
            lower = int(1.05 * lowest)
            if lower < 0.95 * upper:
                budgets.update(upper - (upper - lower) * row // count for row in range(1, count + 1))
                upper = lower
        return sorted(budgets, reverse=True)

    def __str__(self) -> str:
        size, host = _C.format_bytes, self._usual_host_bytes
        smallest, smallest_with_host = self.smallest_budget(), self.smallest_budget(host=host)
        lines = [
            f"One step peaks at {size(self.peak_bytes)} without remat.",
            f"Its smallest budget is {size(smallest)}, or {size(smallest_with_host)} with {size(host)} on the host.",
            f"With the host, these count on a link of {self._link_gb_per_s:.0f} GB/s each way.",
            f"{'budget':>12}{'slowdown':>15}{'with the host':>15}",
        ]
        for budget in self._budgets(smallest, smallest_with_host):
            slowdowns = self._slowdown(budget, None) if budget >= smallest else None, self._slowdown(budget, host)
            cells = ("does not fit" if each is None else f"{each:.2f}" for each in slowdowns)
            lines.append(f"{size(budget):>12}" + "".join(f"{cell:>15}" for cell in cells))
        return "\n".join(lines)
