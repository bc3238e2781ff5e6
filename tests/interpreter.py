"""Triton's interpreter, without the work that has no effect."""

from dataclasses import replace
from functools import cache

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
