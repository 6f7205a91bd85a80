"""Turning a kernel's text into machine code, and giving that to XLA under a name.

Some systems forbid a process to make code, and llvmlite may be broken on others. `is_available`
finds that out before any program is planned with kernels, so that all of it goes to LAPACK.
"""

import ctypes
import functools
import os
import threading
import warnings
from typing import Any

import jax

from devplace._core.errors import Source

_HAS_JITLINK = os.name != "nt"
"""On Windows, llvmlite links only with LLVM's older engine."""

_SAMPLE = "define float @handle(float %x) {\n%y = fadd float %x, 1.5\nret float %y\n}"


class Unavailable(Exception):
    """A kernel could not be loaded, and the user has been told."""


def _machine(triple: str | None = None) -> Any:
    from llvmlite import binding as llvm  # It takes a while to load, and most programs need none.

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    own = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    # The older engine may put code and constants far apart, for which its default model allows.
    near = {"reloc": "pic", "codemodel": "small"}
    model = near if _HAS_JITLINK else {"codemodel": "jitdefault", "jit": True}
    return target.create_target_machine(**({} if triple else own), opt=1, **model)


def machine_code(text: str, triple: str | None = None) -> bytes:
    """An object file for this machine, or for a plain one of another kind."""
    from llvmlite import binding as llvm

    machine = _machine(triple)
    parsed = llvm.parse_assembly(text, llvm.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    # The code is already vectorized and unrolled. LLVM's usual passes, and its higher levels of
    # optimization, make the first call longer and the kernel no faster.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(parsed)


@functools.cache
def _linker() -> Any:
    from llvmlite import binding as llvm

    # JITLink keeps a kernel's code and constants together. The default linker can put them over
    # 2 GiB apart once CUDA has reserved its addresses, and then aborts the process.
    return llvm.create_lljit_compiler(use_jit_link=True)


def _link(name: str, text: str) -> tuple[int, object]:
    """The address of the function `handle`, and what keeps it alive."""
    from llvmlite import binding as llvm

    if _HAS_JITLINK:
        library = llvm.JITLibraryBuilder().add_object_img(machine_code(text))
        linked = library.add_current_process().export_symbol("handle").link(_linker(), name)
        return linked["handle"], linked
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code(text)))
    engine.finalize_object()
    return engine.get_function_address("handle"), engine


_lock = threading.Lock()
_loaded: dict[str, object] = {}
"""XLA cannot forget a handler, so each kernel's code stays for the life of the process."""
_failures: list[str] = []


def load(name: str, text: str) -> None:
    """Make a kernel a custom call of XLA's, unless it is one already."""
    with _lock:
        if name in _loaded:
            return
        try:
            address, _loaded[name] = _link(name, text)
        except (ImportError, OSError, RuntimeError) as cause:
            _failures.append(name)
            if len(_failures) == 1:
                message = (
                    "devplace cannot load a vector kernel here, so batches of small matrices use"
                    f" LAPACK, which is slower. The cause was in llvmlite: {cause}"
                )
                warnings.warn_explicit(message, UserWarning, *Source.here().line)
            raise Unavailable(name) from cause
        if text is not _SAMPLE:
            capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address))
            jax.ffi.register_ffi_target(name, capsule, platform="cpu")


@functools.cache
def is_available() -> bool:
    try:
        load("devplace_sample", _SAMPLE)
    except Unavailable:
        return False
    return True
