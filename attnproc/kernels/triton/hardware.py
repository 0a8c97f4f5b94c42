"""The features of each GPU architecture, and the tile sizes that fit it."""

import functools
from typing import NamedTuple

import torch


class TileConfig(NamedTuple):
    """The queries and keys per tile of an attention kernel, and its Triton launch options."""

    tile_q: int
    tile_k: int
    num_warps: int
    num_stages: int


class Hardware(NamedTuple):
    """A GPU architecture.

    Attributes:
        capability: The CUDA compute capability as 10 * major + minor, or None on ROCm.
        radeon: Whether it is an AMD RDNA GPU, which has half the registers of an Instinct.
    """

    capability: int | None
    radeon: bool = False

    @property
    def has_descriptors(self) -> bool:
        """Whether kernels can load through tensor descriptors (TMA)."""
        return self.capability is not None and self.capability >= 90

    @property
    def has_fp8(self) -> bool:
        """Whether the tensor cores support `float8_e4m3fn`."""
        return self.capability is not None and self.capability >= 89

    def get_forward_tiles(self, block_size: tuple[int, int], padded_dim: int) -> TileConfig:
        """Return tiles that divide `block_size` and fit the shared memory of every GPU of this capability."""
        if padded_dim > 128:
            return self._get_large_head_tiles(block_size)[0]
        if self.radeon:  # On gfx1100 the tiles below spill up to 1,492 registers, and these 100 or fewer.
            preferred = TileConfig(128, 32, 8, 1)
        elif self.capability is None:  # 64 KB of shared memory
            preferred = TileConfig(128, 64, 4, 1)
        elif self.capability == 90:  # 227 KB
            preferred = TileConfig(128, 128, 8, 3)
        else:  # 99 KB or more
            preferred = TileConfig(128, 64, 8, 3)
        tile_q, tile_k = min(preferred.tile_q, block_size[0]), min(preferred.tile_k, block_size[1])
        return TileConfig(tile_q, tile_k, min(preferred.num_warps, tile_q // 16), preferred.num_stages)

    def get_backward_tiles(self, block_size: tuple[int, int], padded_dim: int) -> tuple[TileConfig, TileConfig]:
        """Return the tiles of the dQ kernel and of the dK/dV kernel, under the constraints of `get_forward_tiles`."""
        if padded_dim > 128:
            return self._get_large_head_tiles(block_size)[1:]
        if self.capability is None:
            return TileConfig(64, 32, 4, 1), TileConfig(32, 64, 4, 1)
        if self.capability != 90:
            return TileConfig(64, 32, 4, 3), TileConfig(32, 64, 4, 3)
        dq_tiles = TileConfig(128, 64, 8, 3) if block_size[0] > 64 else TileConfig(64, 64, 4, 2)
        dkv_tiles = TileConfig(64, 128, 8, 3) if block_size[1] > 64 else TileConfig(64, 64, 4, 2)
        return dq_tiles, dkv_tiles

    def _get_large_head_tiles(self, block_size: tuple[int, int]) -> tuple[TileConfig, TileConfig, TileConfig]:
        """Return the forward, dQ and dK/dV tiles for 256 channels, where the accumulators take half the registers."""
        if self.radeon:
            return TileConfig(32, 32, 8, 1), TileConfig(32, 16, 8, 1), TileConfig(16, 32, 8, 1)
        if self.capability is None:
            return TileConfig(64, 32, 4, 1), TileConfig(32, 32, 4, 1), TileConfig(32, 32, 4, 1)
        if self.capability != 90:
            return TileConfig(64, 32, 4, 2), TileConfig(32, 32, 4, 2), TileConfig(32, 32, 4, 2)
        tile_q = min(block_size[0], 128)
        num_warps = tile_q // 16
        return TileConfig(tile_q, 64, num_warps, 2), TileConfig(tile_q, 32, num_warps, 2), TileConfig(32, 64, 8, 3)


@functools.cache
def get_hardware(device: torch.device) -> Hardware:
    """Return the architecture of a CUDA or ROCm device."""
    if torch.version.hip:
        return Hardware(None, radeon=torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx1"))
    major, minor = torch.cuda.get_device_capability(device)
    return Hardware(10 * major + minor)
