"""The processor that the kernels are compiled for, and the vector sizes that suit it."""

import os

import llvmlite.binding as llvm

# Numba's own variables can name a lesser processor than this one.
NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = os.environ.get(
    "NUMBA_CPU_FEATURES",
    "" if "NUMBA_CPU_NAME" in os.environ else llvm.get_host_cpu_features().flatten(),
)
TRIPLE = llvm.get_process_triple()


def register_block(triple: str, features: str) -> tuple[int, int, int]:
    """The floats in a vector, and the rows and vectors of a product that fit in the registers."""
    if "+avx512f" in features.split(","):
        return 16, 8, 2
    if "+avx" in features.split(","):
        return 8, 4, 2
    return (4, 4, 4) if triple.startswith(("aarch64", "arm64")) else (4, 4, 2)


LANES, BLOCK_ROWS, BLOCK_VECTORS = register_block(TRIPLE, FEATURES)


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(TRIPLE).create_target_machine(NAME, FEATURES, opt=3, jit=True)
