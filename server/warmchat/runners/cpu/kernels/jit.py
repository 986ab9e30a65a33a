"""Decorators that turn Python into kernels, and LLVM IR into operations that kernels can call."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from warmchat.runners.cpu.kernels.linking import EntryPointCompiler, KernelCompiler
from warmchat.runners.cpu.sources import KERNELS, source_digest

Function = TypeVar("Function", bound=Callable[..., Any])

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()

SOURCE_DIGEST = source_digest(KERNELS)


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call.

    It cannot allocate: reference counts are off, as threads would fight over them.
    """
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "pipeline_class": KernelCompiler}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def entry_point(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, and its machine code is cached on disk."""
    # Put the digest in the name of the cache file, as Numba notices changes only in the function's own source file.
    function.__qualname__ += f"_{SOURCE_DIGEST}"
    options = {"_nrt": False, "no_cfunc_wrapper": True, "pipeline_class": EntryPointCompiler}
    return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy", **options)(function))


def operation(result: Any = types.void) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(builder, *values)` callable from kernels, without its first argument.

    A contiguous array arrives as a pointer to its first element, and any integer as an i64.
    """

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def codegen(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = []
            for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True):
                if isinstance(kind, types.Array):
                    value = context.make_array(kind)(context, builder, value).data
                elif isinstance(kind, types.Integer):
                    value = context.cast(builder, value, kind, types.int64)
                values.append(value)
            returned = emit(builder, *values)
            return context.get_dummy_value() if returned is None else returned

        def typer(_context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), codegen

        typer.__name__ = emit.__name__
        return cast(Callable[..., Any], intrinsic(typer))

    return decorate


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C library function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def pointer_to(builder: Any, base: Any, offset: Any, kind: Any) -> Any:
    """Emit the address of `base[offset]`, as a pointer to `kind`."""
    index = I64(offset) if isinstance(offset, int) else offset
    return builder.bitcast(builder.gep(base, [index]), kind.as_pointer())
