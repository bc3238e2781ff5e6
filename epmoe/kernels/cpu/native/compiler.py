"""From LLVM's IR to a function's address, by way of a cache of object files."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import llvmlite
from llvmlite import binding as llvm

from epmoe.kernels.cpu.native.ir import Code

_DIGEST = 32  # bytes of SHA-256, which open a cached file

_engines: list[llvm.ExecutionEngine] = []  # they own the code, which is never unloaded


def load(code: Code) -> int:
    text, features = str(code), ",".join(f"+{name}" for name in code.machine.features)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine("x86-64", features, opt=2, jit=True)
    key = f"{llvmlite.__version__} {target.triple} {features}\n{text}"
    name = f"{hashlib.sha256(key.encode()).hexdigest()}.o"
    if (binary := _read(name)) is None:
        _write(name, binary := _compile(text, machine))
    _engines.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine))
    engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
    engine.finalize_object()
    return engine.get_function_address("kernel")


def _compile(text: str, machine: llvm.TargetMachine) -> bytes:
    """Kernels are written as they should run, so their variables need only become registers."""
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def _folder() -> Path:
    """Raises RuntimeError for a user without a home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "epmoe", "cpu")


def _read(name: str) -> bytes | None:
    with suppress(OSError, RuntimeError):
        content = (_folder() / name).read_bytes()
        if hashlib.sha256(content[_DIGEST:]).digest() == content[:_DIGEST]:
            return content[_DIGEST:]
    return None


def _write(name: str, binary: bytes) -> None:
    """Other ranks may do the same at once. Where it fails, the next process compiles again."""
    with suppress(OSError, RuntimeError):
        (folder := _folder()).mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            (path := Path(private, name)).write_bytes(hashlib.sha256(binary).digest() + binary)
            path.replace(folder / name)
