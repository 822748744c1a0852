"""GPUs, as far as XLA needs to know one to compile for it. The figures are NVIDIA's."""

from dataclasses import dataclass

import jax
from jax.experimental import topologies


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory_gib: int
    gigabytes_per_second: int
    multiprocessors: int
    lanes: int
    threads: int
    shared_kib: int
    shared_kib_per_block: int
    l2_mib: int
    gigahertz: float

    def devices(self, count: int) -> list[jax.Device]:
        """Devices that can be compiled for, but not run on. Needs JAX's CUDA plugin."""
        described = f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {self.capability[0]} minor: {self.capability[1]} }}
          device_memory_size: {self.memory_gib * 2**30}
          memory_bandwidth: {self.gigabytes_per_second * 10**9}
          core_count: {self.multiprocessors}
          fpus_per_core: {self.lanes}
          threads_per_core_limit: {self.threads}
          shared_memory_per_core: {self.shared_kib * 1024}
          shared_memory_per_block_optin: {self.shared_kib_per_block * 1024}
          l2_cache_size: {self.l2_mib * 2**20}
          clock_rate_ghz: {self.gigahertz}
          threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
        }}
        platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}
        device_description_str: "NVIDIA {self.name}"
        """
        return topologies.get_topology_desc(
            platform="cuda", target_config=described, topology=f"1x1x{count}"
        ).devices


CARDS = {
    "titan-xp": Card("TITAN Xp", (6, 1), 12, 548, 30, 128, 2048, 96, 48, 3, 1.58),
    "t4": Card("Tesla T4", (7, 5), 15, 320, 40, 64, 1024, 64, 64, 4, 1.59),
    "a100": Card("A100-SXM4-40GB", (8, 0), 40, 1555, 108, 64, 2048, 164, 163, 40, 1.41),
    "h100": Card("H100 80GB HBM3", (9, 0), 79, 3352, 132, 128, 2048, 228, 227, 50, 1.98),
}
