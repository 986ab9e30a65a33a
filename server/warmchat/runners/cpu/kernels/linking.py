"""Has Numba optimise all the kernels that an entry point calls as one program.

By itself it optimises each function, and makes machine code for it, together with all that it calls. It also keeps
every function's signature, so a call that is not inlined copies all of `Model`, `Batch` and `Scratch`: about 3 KB.
"""

from typing import Any

from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        """LLVM makes no machine code for a function with this linkage."""
        for function in self._final_module.functions:
            if not function.is_declaration and function.linkage in (Linkage.external, Linkage.linkonce_odr):
                function.linkage = Linkage.available_externally


class _EntryPointLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        """LLVM drops the unused arguments of an internal function, and inlines one that has a single caller."""
        for function in self._final_module.functions:
            if function.linkage == Linkage.available_externally:
                function.linkage = Linkage.internal
        super()._optimize_final_module()


class KernelCompiler(Compiler):  # type: ignore[misc]
    library: type[JITCodeLibrary] = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class EntryPointCompiler(KernelCompiler):
    library = _EntryPointLibrary
