"""A vector of floats for numba, which LLVM lays in the processor's registers.

numba vectorises plain loops, but does not keep a block of sums in registers, which is what makes a product fast.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic, models, register_model

FEATURES = set((config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(","))
LANES = 32 if "+avx512bw" in FEATURES else 16  # two registers on x86, so that two multipliers are kept busy
LOG2_E = 1 / np.log(2)

# numba has no 16-bit floats. They travel as integers, and the integer's sign tells which float it is.
_CARRIERS = {torch.float32: torch.float32, torch.bfloat16: torch.uint16, torch.float16: torch.int16}

_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)
_HALVES, _SHORTS = ir.VectorType(ir.HalfType(), LANES), ir.VectorType(ir.IntType(16), LANES)
_POWER_SERIES = [np.log(2) ** n / np.prod(np.arange(1, n + 1)) for n in range(8)]  # of 2**x, to 1e-8 for |x| <= 0.5


class _Vector(types.Type):
    pass


VECTOR = _Vector("vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A view that `load` and `store` take."""
    return tensor.detach().view(_CARRIERS[tensor.dtype]).numpy()


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Call one of LLVM's own functions."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **options)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Of the element that the first two arguments name: an array and a tuple of indices, which are not checked."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return cgutils.get_item_pointer(
        context, builder, signature.args[0], array, cgutils.unpack_tuple(builder, arguments[1])
    )


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT, LANES), None))


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _INTS(list(range(LANES))), _repeated(builder, builder.trunc(count, _INT)))


def _stored_as(dtype: Any) -> tuple[Any, str]:
    return (_FLOATS, f"v{LANES}f32") if dtype == types.float32 else (_SHORTS, f"v{LANES}i16")


@intrinsic
def load(_: Any, array: Any, indices: Any, count: Any) -> Any:
    """Up to `count` neighbouring elements. The other lanes are zero, and their memory is not touched."""
    kind, suffix = _stored_as(array.dtype)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.bitcast(_address(context, builder, signature, arguments), kind.as_pointer())
        slot = cgutils.alloca_once(builder, kind)
        with builder.if_else(builder.icmp_signed(">=", arguments[2], arguments[2].type(LANES))) as (whole, part):
            with whole:
                builder.store(builder.load(pointer, align=1), slot)
            with part:
                mask = _first_lanes(builder, arguments[2])
                builder.store(
                    _call(builder, f"llvm.masked.load.{suffix}.p0", kind, pointer, _INT(1), mask, kind(None)), slot
                )
        raw = builder.load(slot)
        if array.dtype == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(raw, _INTS), _INTS(16)), _FLOATS)
        return builder.fpext(builder.bitcast(raw, _HALVES), _FLOATS) if array.dtype == types.int16 else raw

    return VECTOR(array, indices, types.intp), build


@intrinsic
def store(_: Any, array: Any, indices: Any, count: Any, vector: Any) -> Any:
    """Write the first `count` lanes, rounded to the array's kind of float."""
    kind, suffix = _stored_as(array.dtype)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, raw = (
            builder.bitcast(_address(context, builder, signature, arguments), kind.as_pointer()),
            arguments[3],
        )
        if array.dtype == types.uint16:  # to the nearest bfloat16, and on a tie to the even one
            bits = builder.bitcast(raw, _INTS)
            half = builder.add(builder.and_(builder.lshr(bits, _INTS(16)), _INTS(1)), _INTS(0x7FFF))
            raw = builder.trunc(builder.lshr(builder.add(bits, half), _INTS(16)), _SHORTS)
        elif array.dtype == types.int16:
            raw = builder.bitcast(builder.fptrunc(raw, _HALVES), _SHORTS)
        with builder.if_else(builder.icmp_signed(">=", arguments[2], arguments[2].type(LANES))) as (whole, part):
            with whole:
                builder.store(raw, pointer, align=1)
            with part:
                mask = _first_lanes(builder, arguments[2])
                _call(builder, f"llvm.masked.store.{suffix}.p0", ir.VoidType(), raw, pointer, _INT(1), mask)

    return types.none(array, indices, types.intp, VECTOR), build


@intrinsic
def broadcast(_: Any, array: Any, indices: Any) -> Any:
    """One element of a float32 array in every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeated(builder, builder.load(_address(context, builder, signature, arguments)))

    return VECTOR(array, indices), build


@intrinsic
def prefetch(_: Any, array: Any, indices: Any) -> Any:
    """Ask for an element's cache line ahead of its use. An address outside the array does no harm."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.bitcast(_address(context, builder, signature, arguments), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(3), _INT(1))

    return types.none(array, indices), build


@intrinsic
def first_lanes(_: Any, vector: Any, count: Any, other: Any) -> Any:
    """The first `count` lanes of `vector`, and the number `other` in the rest."""

    def build(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.select(_first_lanes(builder, arguments[1]), arguments[0], _repeated(builder, arguments[2]))

    return VECTOR(VECTOR, types.intp, types.float32), build


def _operation(work: Callable[..., Any], result: Any = VECTOR) -> Callable[..., Any]:
    """The signature and code of `work(builder, *vectors)`, for arguments that are vectors or numbers."""

    def typed(*kinds: Any) -> Any:
        def build(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
            return work(builder, *(one if one.type == _FLOATS else _repeated(builder, one) for one in arguments))

        return result(*(kind if kind == VECTOR else types.float32 for kind in kinds)), build

    return typed


def _unary(work: Callable[..., Any], result: Any = VECTOR) -> Any:
    return intrinsic(lambda _, one: _operation(work, result)(one))


def _binary(work: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, one, other: _operation(work)(one, other))


def _fma(builder: Any, *vectors: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *vectors)


def _exp2(builder: Any, power: Any) -> Any:
    """A NaN stays one, and a power under -126 gives zero."""
    power = builder.select(builder.fcmp_ordered("<", power, _FLOATS(-127.0)), _FLOATS(-127.0), power)
    power = builder.select(builder.fcmp_ordered(">", power, _FLOATS(127.0)), _FLOATS(127.0), power)
    # Adding 1.5 * 2**23 rounds to a whole number, which is then the sum's low bits.
    rounded = builder.fadd(power, _FLOATS(1.5 * 2**23))
    rest, series = builder.fsub(power, builder.fsub(rounded, _FLOATS(1.5 * 2**23))), _FLOATS(0.0)
    for coefficient in reversed(_POWER_SERIES):
        series = _fma(builder, series, rest, _FLOATS(float(np.float32(coefficient))))
    exponent = builder.shl(builder.add(builder.bitcast(rounded, _INTS), _INTS(127)), _INTS(23))
    return builder.fmul(series, builder.bitcast(exponent, _FLOATS))


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 32)


def _dot_pairs(builder: Any, one: Any, other: Any, addend: Any) -> Any:
    """Each lane of the first two holds a pair of bfloat16. It needs AVX-512 BF16, whose registers have 16 lanes."""
    halves = []
    for first in (0, 16):
        lanes = ir.VectorType(_INT, 16)(list(range(first, first + 16)))
        sums, *factors = (builder.shuffle_vector(vector, vector, lanes) for vector in (addend, one, other))
        pairs = (builder.bitcast(factor, _PAIRS) for factor in factors)
        halves.append(_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *pairs))
    return builder.shuffle_vector(*halves, _INTS(list(range(32))))


def _first_of_pairs(builder: Any, pairs: Any) -> Any:
    """Each lane holds a pair of bfloat16, the first in its lower bits."""
    return builder.bitcast(builder.shl(builder.bitcast(pairs, _INTS), _INTS(16)), _FLOATS)


def _second_of_pairs(builder: Any, pairs: Any) -> Any:
    return builder.bitcast(builder.and_(builder.bitcast(pairs, _INTS), _INTS(-1 << 16)), _FLOATS)


def _total(builder: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return _call(builder, name, ir.FloatType(), ir.FloatType()(0), vector, fastmath=("reassoc",))


def _largest(builder: Any, vector: Any) -> Any:
    return _call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", ir.FloatType(), vector)


def _any_below(builder: Any, vector: Any, limit: Any) -> Any:
    """Or at the limit."""
    bits = builder.bitcast(builder.fcmp_ordered("<=", vector, limit), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


def _where_above(builder: Any, vector: Any, limit: Any, values: Any) -> Any:
    """`values` where `vector` is above the limit or NaN, and zero elsewhere."""
    return builder.select(builder.fcmp_unordered(">", vector, limit), values, _FLOATS(0.0))


fill = _unary(lambda _, number: number)
exp2 = _unary(_exp2)
sqrt = _unary(lambda builder, vector: _call(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, vector))
first_of_pairs = _unary(_first_of_pairs)
second_of_pairs = _unary(_second_of_pairs)
total = _unary(_total, types.float32)
largest = _unary(_largest, types.float32)
add = _binary(ir.IRBuilder.fadd)
multiply = _binary(ir.IRBuilder.fmul)
divide = _binary(ir.IRBuilder.fdiv)
maximum = _binary(lambda builder, one, other: builder.select(builder.fcmp_ordered(">", one, other), one, other))
any_below = intrinsic(lambda _, vector, limit: _operation(_any_below, types.boolean)(vector, limit))
where_above = intrinsic(lambda _, vector, limit, values: _operation(_where_above)(vector, limit, values))
fma = intrinsic(lambda _, one, other, addend: _operation(_fma)(one, other, addend))
dot_pairs = intrinsic(lambda _, one, other, addend: _operation(_dot_pairs)(one, other, addend))
