"""A pytest plugin that runs Triton's kernels under its interpreter where there is no GPU."""

import dataclasses
import importlib.util
import os

import torch


def skip_idle_work():
    """Most of the interpreter's time goes on work that has no effect."""
    from triton.runtime import interpreter

    # It works out whether each integer operation overflowed, but looks at the answer only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the whole language again whenever one function calls another. Once for each module in a launch will do.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **named):
        patched.clear()
        return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def cached_by_type_names(function, count=1):
    """`function`, whose result depends only on the Triton types that are its first `count` arguments."""
    results = {}

    def cached(*arguments):
        key = arguments[0].name, arguments[count - 1].name
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return cached


def reuse_types():
    """It builds the same few types and shapes again for every operation."""
    from triton.language import block_type, tensor
    from triton.runtime import interpreter

    interpreter._get_np_dtype = cached_by_type_names(interpreter._get_np_dtype)
    block_type.to_ir = cached_by_type_names(block_type.to_ir)
    block_type.with_element_ty = cached_by_type_names(block_type.with_element_ty, 2)
    initialise = tensor.__init__

    @cached_by_type_names
    def attributes(type):
        initialise(blank := object.__new__(tensor), None, type)
        return vars(blank)

    tensor.__init__ = lambda self, handle, type: vars(self).update(attributes(type), handle=handle)


def type_comparisons_as_booleans():
    """It gives a comparison the type of its operands, so a scalar one that is broadcast into a mask spoils the mask."""
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder

    binary_op = InterpreterBuilder.binary_op

    def typed(*arguments):
        result = binary_op(*arguments)
        if result.data.dtype == bool:
            result.dtype = int1
        return result

    InterpreterBuilder.binary_op = typed


if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it as it is imported, and transformers imports it
    if importlib.util.find_spec("triton"):
        skip_idle_work()
        reuse_types()
        type_comparisons_as_booleans()
