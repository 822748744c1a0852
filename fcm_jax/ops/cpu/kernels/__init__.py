"""The source of the CPU kernels, in Numba's subset of Python.

Only the compiling process imports these modules. Shapes arrive at run time, in a `Job`, so one
compilation serves every network. Start reading at `winograd`.
"""
