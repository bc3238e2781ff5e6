"""The part of Gluon that the Hopper kernels use, in Triton's interpreter, which has none of it.

Their own source then runs on `machine.py`. Layouts only say where values lie, and are ignored.
Shared memory starts as NaN, and is NaN again from the start of a copy until it lands. Global memory
may be touched only inside the tensors of the launch.
"""

import math
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import machine
import numpy as np
import torch
import triton
import triton.language as tl
from greenlet import getcurrent
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime import interpreter

_AS_IN_TRITON = """atomic_add cdiv fma load max max_contiguous maximum minimum multiple_of
num_programs program_id split static_assert static_range store where""".split()  # noqa: SIM905
_OPERANDS = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}
_builder = interpreter.interpreter_builder


def _tensor(array, dtype):
    handle = interpreter.TensorHandle(np.array(array), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(array.shape)))


@dataclass
class Shared:
    array: np.ndarray
    dtype: tl.dtype

    @classmethod
    def allocate(cls, dtype, shape, layout):
        if isinstance(layout, mbarrier.MBarrierLayout):
            return cls(np.array([[machine.Barrier()] for _ in range(shape[0])]), dtype)
        memory = cls(np.empty(list(map(int, shape)), interpreter._get_np_dtype(dtype)), dtype)
        memory.poison()
        return memory

    @property
    def shape(self):
        return list(self.array.shape)

    def index(self, i):
        assert 0 <= int(i) < len(self.array)
        return Shared(self.array[int(i)], self.dtype)

    def slice(self, start, length, dim=0):
        assert 0 <= start <= self.shape[dim] - length
        cut = (slice(None),) * dim + (slice(start, start + length),)
        return Shared(self.array[cut], self.dtype)

    def permute(self, order):
        return Shared(self.array.transpose(order), self.dtype)

    def _reinterpret(self, dtype, shape, layout):
        flat = self.array.reshape(-1, copy=False).view(interpreter._get_np_dtype(dtype))
        return Shared(flat.reshape(list(map(int, shape))), dtype)

    def load(self, layout):
        machine.pause()
        return _tensor(self.array, self.dtype)

    def store(self, values):
        assert values.dtype == self.dtype and values.handle.data.shape == self.array.shape
        machine.pause()
        self.array[...] = values.handle.data

    def poison(self):
        self.array.view(np.uint8)[...] = 0xFF


class Product:
    """A `wgmma` in flight. It may read shared memory at any time until it is waited for."""

    def __init__(self, a, b, total, use_acc=True, is_async=False):
        assert is_async and a.dtype == b.dtype
        self.reads = [(x.array, x.array.copy()) for x in (a, b) if isinstance(x, Shared)]
        arrays = (x.array if isinstance(x, Shared) else x.handle.data for x in (a, b))
        left, right = (torch.tensor(x).view(_OPERANDS[a.dtype]).double() for x in arrays)
        before = total.sums if isinstance(total, Product) else total.handle.data
        self.sums = ((left @ right).numpy() + (before if use_acc else 0)).astype(np.float32)
        getcurrent().products.append(self)


def _wait_for_products(in_flight, deps):
    machine.pause()
    products = getcurrent().products
    while len(products) > in_flight:
        unchanged = all(np.array_equal(*pair) for pair in products.popleft().reads)
        assert unchanged, "an operand was overwritten while it was multiplied"
    assert not any(each is product for each in deps for product in products)
    results = [_tensor(x.sums, tl.float32) if isinstance(x, Product) else x for x in deps]
    return tuple(results) if len(results) > 1 else results[0]


def _wait(barrier, parity, pred=True):
    if pred:
        awaited = int(parity)
        machine.pause(lambda: barrier.array[0].parity != awaited)


def _arrive(barrier, count=1, pred=True, expected=0):
    if pred:
        machine.pause()
        barrier.array[0].update(int(count), int(expected))


def _copy_box(source, corner, barrier, target):
    assert target.shape == source.block_shape and max(target.shape) <= 256
    corner = list(map(int, corner))
    assert min(corner) >= 0
    inside = source.array[tuple(slice(i, i + n) for i, n in zip(corner, target.shape, strict=True))]

    def land():
        target.array[...] = 0
        target.array[tuple(map(slice, inside.shape))] = inside
        barrier.array[0].update(expected=-target.array.nbytes)

    target.poison()
    machine.in_any_order(land)


def _copy_rows(target, pointers, mask=None):
    assert list(pointers.handle.data.shape) == target.shape

    def land():
        target.array[...] = tl.load(pointers, mask).handle.data

    target.poison()
    getcurrent().copies.waiting.append(land)


def _arrive_after_copies(barrier, increment_count):
    assert not increment_count
    getcurrent().copies.waiting.append(partial(barrier.array[0].update, 128))


def _wait_for_copies(in_flight):
    assert in_flight == 0
    copies = getcurrent().copies
    machine.pause(lambda: not copies.waiting)


def _specialize(partitions, warps, registers):
    machine.side_by_side([partial(function, *arguments) for function, arguments in partitions])


def _prefetch(pointers, sizes):
    first = pointers.to(tl.pointer_type(tl.uint8))
    tl.load(first, sizes > 0), tl.load(first + sizes - 1, sizes > 0)


def _on_device(argument):
    if not isinstance(argument, TensorDescriptor):
        return interpreter._implicit_cvt(argument)
    base, shape = argument.base, list(argument.block_shape)
    return SimpleNamespace(
        array=base.as_strided(argument.shape, argument.strides).numpy(),
        dtype=interpreter._implicit_cvt(base).dtype.element_ty,
        block_shape=shape,
        block_type=SimpleNamespace(nbytes=math.prod(shape) * base.itemsize),
        layout=argument.layout,
    )


def _plain(constant):
    if isinstance(constant, tuple):
        return interpreter._tuple_create(constant, map(_plain, constant))
    return constant.value


def _extents(arguments):
    for each in arguments:
        if isinstance(each, tuple):
            yield from _extents(each)
        elif isinstance(each, torch.Tensor) and each.numel():
            storage = each.untyped_storage()  # a woven row is longer than its tensor says
            yield each.data_ptr(), storage.data_ptr() + storage.nbytes()


def _confined(extents):
    """Patches the interpreter's loads and stores."""
    memory = interpreter._interpreter

    def check(addresses, mask):
        addresses = addresses[mask.reshape(addresses.shape)][:, None]
        inside = (extents[:, 0] <= addresses) & (addresses < extents[:, 1])
        assert inside.any(1).all(), "an address lies outside every tensor"

    def load(addresses, mask, *rest):
        check(addresses, mask)
        return unchecked["load"](addresses, mask, *rest)

    def store(addresses, values, mask):
        check(addresses, mask)
        return unchecked["store"](addresses, values, mask)

    unchecked = {"load": memory.load, "store": memory.store}
    return patch.multiple(memory, load=load, store=store)


@triton.jit
def _interpreted(function):
    function()
    tl.debug_barrier()


class Function(interpreter.InterpretedFunction):
    def __call__(self, *arguments):
        return self.rewrite()(*arguments)

    def run(self, *arguments, grid, warmup, **options):
        constants = [_plain(options[name]) for name in self.arg_names[len(arguments) :]]

        def programs():
            gpu, on_device = machine.Machine(), list(map(_on_device, arguments))
            _builder.set_grid_dim(*grid, 1, 1)
            for program in range(*grid):
                machine.Warpgroup(gpu, program, partial(self, *on_device, *constants))
            gpu.run(lambda program: _builder.set_grid_idx(program, 0, 0))

        with _confined(np.array(list(_extents(arguments)), np.uint64)):
            _interpreted[(1,)](programs)


def _jit(function=None, **_):
    return Function(function) if function else _jit


def _as_in_triton(name, *arguments, **options):
    return getattr(tl, name)(*arguments, **options)  # it is patched anew for each launch


@cache
def install():
    """Before epmoe is imported."""
    vars(gl).update(
        {name: partial(_as_in_triton, name) for name in _AS_IN_TRITON},
        allocate_shared_memory=Shared.allocate,
        arange=lambda start, end, layout: tl.arange(start, end),
        convert_layout=lambda values, layout, is_trivial=False: values,
        full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
        shared_memory_descriptor=Shared,
        thread_barrier=machine.pause,
        warp_specialize=_specialize,
    )
    vars(mbarrier).update(
        arrive=_arrive,
        expect=lambda barrier, size: _arrive(barrier, expected=size),
        init=lambda barrier, count: barrier.array[0].start(int(count)),
        wait=_wait,
    )
    vars(async_copy).update(
        async_copy_global_to_shared=_copy_rows,
        commit_group=lambda: None,
        mbarrier_arrive=_arrive_after_copies,
        wait_group=_wait_for_copies,
    )
    vars(hopper).update(warpgroup_mma=Product, warpgroup_mma_wait=_wait_for_products)
    tma.async_copy_global_to_shared, gluon.jit, tl.block_type.layout = _copy_box, _jit, None

    from epmoe.kernels import ptx

    vars(ptx).update(advance=lambda at, by: at + by, keep_order=lambda: None, prefetch=_prefetch)
