"""Compile the kernels, and write their object code to standard output."""

import sys

import llvmlite.binding as llvm

from fcm_jax.ops.cpu import processor
from fcm_jax.ops.cpu.job import ENTRY
from fcm_jax.ops.cpu.kernels.handler import handle, work


def optimised(machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Numba would optimise each function again in each of its callers. This does it once."""
    module = llvm.parse_assembly(handle.inspect_llvm())
    module.link_in(llvm.parse_assembly(work.inspect_llvm()))
    for function in module.functions:
        if function.name == handle.native_name:
            function.name = ENTRY
        elif not function.is_declaration:
            function.linkage = "internal"
            # Each loop nest keeps the registers to itself, and has its name in a profile.
            if "fcm_jax" in function.name and b"alwaysinline" not in b"".join(function.attributes):
                function.add_function_attribute("noinline")
    for variable in module.global_variables:
        if not variable.is_declaration:
            variable.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes = builder.getModulePassManager()
    # Only now is it plain that nothing raises, so that Numba's calls into Python can go.
    passes.add_ipsccp_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_strip_dead_prototype_pass()
    passes.run(module, builder)
    if needed := [f.name for f in module.functions if f.name.startswith(("numba_", "Py"))]:
        raise RuntimeError(f"a kernel needs Numba's runtime: {needed}")
    return module


if __name__ == "__main__":
    machine = processor.target_machine()
    sys.stdout.buffer.write(machine.emit_object(optimised(machine)))
