"""Triton's interpreter, without the work that has no effect."""

from dataclasses import replace
from functools import cache
from operator import index

import torch
import triton.language as tl
from triton.runtime import interpreter


@cache
def quicken():
    """It patches the language again for each call of a device function, though a launch's patches
    hold until it ends. And it tests integers for overflow, which it reports only when debugging.
    """
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @cache
    def languages(function):
        visible = function.__globals__.values()
        return tuple(any(value is language for value in visible) for language in (tl, tl.core))

    def patch_if_new(function):
        if languages(function) not in patched:
            patched.add(languages(function))
            return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    if not torch.cuda.is_available():  # the compiler shares these classes
        _remember_types()


def _remember_types():
    """Each operation describes its operands' types and shapes anew: most of its time."""
    describe, wrap, to_numpy = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, dtypes = {}, {}, {}

    def block_type(self, element_ty, shape):
        if (key := (element_ty.name, *map(index, shape))) not in blocks:
            describe(self, element_ty, shape)
            blocks[key] = vars(self)
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            wrap(self, handle, type)
            tensors[type.name] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, type, type.scalar
        self.shape, self.numel = tensors[type.name]

    def numpy_dtype(dtype):
        if dtype.name not in dtypes:
            dtypes[dtype.name] = to_numpy(dtype)
        return dtypes[dtype.name]

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor
    interpreter._get_np_dtype = numpy_dtype
