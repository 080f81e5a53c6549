"""RegionTable: the memory of one frame's step, and the policy by which it grows.

Kernels check each symbolic size against its region's capacity. If one does not fit, the step ends, its regions grow,
and it runs again from its inputs. They grow geometrically and are kept, so repeated calls do not run twice.
"""

from collections.abc import Container, Mapping

from nnrt.devices.cuda.program import CudaProgram, Failure, Location, Region
from nnrt.devices.cuda.runtime.driver import Allocation, Gpu
from nnrt.graph import Dim, dims

_INITIAL_TYPICAL_SIZE = 64
_INITIAL_SPECULATIVE_BYTES = 4 << 20
_MIN_GROWTH_FACTOR = 1.5


class RegionTable:
    def __init__(self, gpu: Gpu, program: CudaProgram, constants: Mapping[Region, Allocation]) -> None:
        self._gpu = gpu
        self.allocations = dict(constants)
        regions = [program.header, *(location.region for location in program.locations.values())]
        self._sizes = {region: set(region.sizes) for region in regions if region.data is None}
        self._required_bytes: dict[Region, int] = {}
        # Sizes that only the device knows are estimated with their symbols at one value, up to a limit in bytes.
        self._typical_size, self._max_speculative_bytes = _INITIAL_TYPICAL_SIZE, _INITIAL_SPECULATIVE_BYTES

    def get_address(self, location: Location) -> int:
        return self.allocations[location.region].address + location.offset

    def record_overflow(self, failure: Failure, required_bytes: int, input_sizes: Mapping[dims.Symbol, int]) -> None:
        """Make the next `reserve_regions` grow the region of `failure`, and the others in proportion."""
        assert failure.region
        self._required_bytes[failure.region] = required_bytes
        if isinstance(size := dims.substitute(failure.size, input_sizes), dims.Expr):
            self._required_bytes[failure.region] *= 2
            self._max_speculative_bytes = max(self._max_speculative_bytes, 2 * required_bytes)
            while self._typical_size < dims.MAX_SIZE and self._estimate_bytes(size) < 2 * required_bytes:
                self._typical_size *= 2

    def _estimate_bytes(self, size: Dim) -> int:
        if isinstance(size, int):
            return size
        return min(dims.estimate_value(size, self._typical_size), self._max_speculative_bytes)

    def reserve_regions(self, input_sizes: Mapping[dims.Symbol, int], resident: Container[Region]) -> bool:
        """Grow the regions for these sizes of the inputs. Return whether any address has changed.

        The `resident` host regions move to device memory, since their tensors are there.
        """
        has_changed, cache = False, dict[dims.Atom, Dim]()
        for region, sizes in self._sizes.items():
            estimates = (self._estimate_bytes(dims.substitute(size, input_sizes, cache)) for size in sizes)
            required_bytes = max(self._required_bytes.pop(region, 0), *estimates, 0)
            previous, is_host = self.allocations.get(region), region.is_host and region not in resident
            if previous and previous.size >= required_bytes and previous.is_host == is_host:
                continue
            if previous:
                growth_factor = _MIN_GROWTH_FACTOR if previous.size < required_bytes else 1
                required_bytes = max(required_bytes, int(previous.size * growth_factor))
                del previous, self.allocations[region]
            self.allocations[region], has_changed = Allocation(self._gpu, required_bytes, is_host=is_host), True
        return has_changed
