"""Whether the system holds the cores' clocks down to save power."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from corewise._runtime.sysfs import read_sysfs

_SELF_GOVERNING_DRIVERS = ("intel_pstate", "amd-pstate-epp")
"""Their `powersave` follows the load, steered by a preference. Any other driver's holds the lowest clock."""

_NUMERIC_BALANCE = 128  # Intel takes a preference from 0, for performance, to 255


class Governor(NamedTuple):
    name: str
    driver: str
    preference: str

    @property
    def warning(self) -> str | None:
        if self.name == "conservative":
            return "The conservative governor raises the clock slowly. Choose the performance governor."
        if self.name != "powersave":
            return None
        if self.driver not in _SELF_GOVERNING_DRIVERS:
            return (
                "The powersave governor holds cores at their lowest clock. Choose the performance governor."
            )
        if self.preference in ("power", "balance_power") or (
            self.preference.isdecimal() and int(self.preference) > _NUMERIC_BALANCE
        ):
            return f"The cores' energy preference, {self.preference}, saves power. Set it to performance."
        return None


def read_governors(cpus: Iterable[int], root: Path = Path("/")) -> list[Governor]:
    """Each setting that some of these CPUs have. Virtual machines usually have none."""
    files = "scaling_governor", "scaling_driver", "energy_performance_preference"
    folders = (root / f"sys/devices/system/cpu/cpu{cpu}/cpufreq" for cpu in cpus)
    found = {Governor(*(read_sysfs(folder / file) for file in files)) for folder in folders}
    return sorted(governor for governor in found if governor.name)
