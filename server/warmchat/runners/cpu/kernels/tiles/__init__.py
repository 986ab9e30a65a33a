"""The matmul's inner loops. They are generated as LLVM IR, for each weight format in use and for one instruction set.

Sums of integers are exact, and the float operations on them have a fixed order. So a result does not depend on how
many rows share a tile, or on the instruction set.
"""
