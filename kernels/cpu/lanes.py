"""A SIMD value for numba: WIDTH numbers that every operator works on at once.

LLVM's loop vectoriser gives up on a maximum that must notice NaN, and finishes each row in
scalar code. Explicit vectors have neither fault, and LLVM lowers them to whatever the CPU has:
AVX-512, AVX2 or NEON. A scalar beside lanes is converted to their type and repeated.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16

# Lanes exist only in compiled code, where numba checks their types.
Lanes: TypeAlias = Any
Typed: TypeAlias = tuple[Any, Callable[..., Any]]

_intrinsic: Callable[[Callable[..., Typed]], Callable[..., Any]] = intrinsic
_INDEX = ir.IntType(32)
_NUMBERS = ir.Constant(ir.VectorType(_INDEX, WIDTH), list(range(WIDTH)))


class LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, WIDTH))


def _repeat(builder: Any, scalar: Any) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, WIDTH), ir.Undefined)
    first = builder.insert_element(blank, scalar, _INDEX(0))
    return builder.shuffle_vector(first, blank, ir.Constant(_NUMBERS.type, None))


def _first_lanes(operands: Any) -> LanesType:
    return next(operand for operand in operands if isinstance(operand, LanesType))


def _as_lanes(context: Any, builder: Any, operands: Any, values: Any) -> list[Any]:
    dtype = _first_lanes(operands).dtype
    return [
        value
        if isinstance(operand, LanesType)
        else _repeat(builder, context.cast(builder, value, operand, dtype))
        for operand, value in zip(operands, values, strict=True)
    ]


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _suffix(vector: Any) -> str:
    return f"v{WIDTH}{vector.element.intrinsic_name}"


def _define(function: Any, on_floats: str, on_integers: str, comparison: str = "") -> None:
    """Give lanes a binary operator, by the names of llvmlite's instructions for it."""

    def result_type(left: Any, right: Any) -> LanesType | None:
        dtypes = {side.dtype for side in (left, right) if isinstance(side, LanesType)}
        if len(dtypes) != 1:
            return None
        return LanesType(types.boolean if comparison else dtypes.pop())

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        floating = isinstance(_first_lanes(signature.args).dtype, types.Float)
        instruction = getattr(builder, on_floats if floating else on_integers)
        operands = _as_lanes(context, builder, signature.args, values)
        return instruction(comparison, *operands) if comparison else instruction(*operands)

    type_callable(function)(lambda _: result_type)
    for sides in (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType):
        lower_builtin(function, *sides)(lower)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", "")
_define(operator.and_, "", "and_")
_define(operator.or_, "", "or_")
_define(operator.xor, "", "xor")
_define(operator.lshift, "", "shl")
_define(operator.rshift, "", "lshr")
_define(operator.lt, "fcmp_ordered", "icmp_signed", "<")
_define(operator.gt, "fcmp_ordered", "icmp_signed", ">")
_define(operator.eq, "fcmp_ordered", "icmp_signed", "==")
_define(operator.ne, "fcmp_unordered", "icmp_signed", "!=")

type_callable(operator.invert)(lambda _: lambda mask: mask if isinstance(mask, LanesType) else None)
lower_builtin(operator.invert, LanesType)(lambda _, builder, __, values: builder.not_(values[0]))


@_intrinsic
def lane_numbers(_: Any) -> Typed:
    """0, 1, ..., WIDTH - 1 as int32."""
    return LanesType(types.int32)(), lambda *_: _NUMBERS


@_intrinsic
def full(_: Any, like: Any, value: Any) -> Typed:
    """Lanes that all hold the value, with the element type of an array or of other lanes."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _repeat(builder, context.cast(builder, values[1], value, like.dtype))

    return LanesType(like.dtype)(like, value), lower


@_intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Typed:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sides = _as_lanes(context, builder, signature.args[1:], values[1:])
        return builder.select(values[0], *sides)

    return _first_lanes((chosen, otherwise))(mask, chosen, otherwise), lower


@_intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Typed:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _as_lanes(context, builder, signature.args, values)
        vector = operands[0].type
        return _call(builder, f"llvm.fmuladd.{_suffix(vector)}", vector, operands)

    return _first_lanes((left, right, addend))(left, right, addend), lower


@_intrinsic
def convert(_: Any, lanes: Any, like: Any) -> Typed:
    """The same numbers in the float type of an array or of other lanes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        if isinstance(lanes.dtype, types.Integer):
            return builder.sitofp(values[0], vector)
        widens = like.dtype.bitwidth > lanes.dtype.bitwidth
        return (builder.fpext if widens else builder.fptrunc)(values[0], vector)

    return LanesType(like.dtype)(lanes, like), lower


@_intrinsic
def as_int32(_: Any, lanes: Any) -> Typed:
    """Narrower unsigned integers, or a mask as 0 and 1."""

    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.zext(values[0], _NUMBERS.type)

    return LanesType(types.int32)(lanes), lower


@_intrinsic
def reinterpret(_: Any, lanes: Any) -> Typed:
    """Floats as the integers with the same bits, or the reverse."""
    kind = "int" if isinstance(lanes.dtype, types.Float) else "float"
    result = LanesType(getattr(types, f"{kind}{lanes.dtype.bitwidth}"))

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(lanes), lower


@_intrinsic
def lane(_: Any, lanes: Any, number: Any) -> Typed:
    return lanes.dtype(lanes, number), lambda _, builder, __, args: builder.extract_element(*args)


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    """Fold lanes in halves: the order is fixed, so results are the same on every CPU."""

    def reduce(_: Any, lanes: Any) -> Typed:
        def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
            vector, half = values[0], WIDTH // 2
            while half:
                picks = ir.VectorType(_INDEX, half)
                low, high = (
                    builder.shuffle_vector(vector, vector, picks(list(range(first, first + half))))
                    for first in (0, half)
                )
                vector, half = combine(builder, low, high), half // 2
            return builder.extract_element(vector, _INDEX(0))

        return lanes.dtype(lanes), lower

    return _intrinsic(reduce)


float_sum = _reduction(lambda builder, a, b: builder.fadd(a, b))
float_max = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
int_min = _reduction(lambda builder, a, b: builder.select(builder.icmp_signed("<", a, b), a, b))
any_true = _reduction(lambda builder, a, b: builder.or_(a, b))


# Memory. Arrays are C-contiguous, offsets count elements from the first, and nothing is checked.


def _address(context: Any, builder: Any, array: Any, values: Any) -> Any:
    return builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])


def _first(builder: Any, count: Any) -> Any:
    """The mask of the first `count` lanes."""
    capped = builder.select(
        builder.icmp_signed("<", count, count.type(WIDTH)), count, count.type(WIDTH)
    )
    return builder.icmp_signed("<", _NUMBERS, _repeat(builder, builder.trunc(capped, _INDEX)))


@_intrinsic
def load(_: Any, array: Any, offset: Any) -> Typed:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = context.get_value_type(signature.return_type).as_pointer()
        address = builder.bitcast(_address(context, builder, array, values), pointer)
        return builder.load(address, align=1)

    return LanesType(array.dtype)(array, types.int64), lower


@_intrinsic
def load_first(_: Any, array: Any, offset: Any, count: Any, fill: Any) -> Typed:
    """Load no more than `count` elements, and put `fill` in the other lanes."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        filled = _repeat(builder, values[3])
        address = _address(context, builder, array, values)
        arguments = [address, _INDEX(1), _first(builder, values[2]), filled]
        return _call(builder, f"llvm.masked.load.{_suffix(filled.type)}.p0", filled.type, arguments)

    return LanesType(array.dtype)(array, types.int64, types.int64, array.dtype), lower


@_intrinsic
def load_word(_: Any, array: Any, offset: Any) -> Typed:
    """The eight bytes from an offset on, as one integer."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address = _address(context, builder, array, values)
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return types.uint64(array, types.int64), lower


@_intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Typed:
    """Begin to fetch an element's cache line. It is harmless beyond the array's end."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, values), cgutils.voidptr_t)
        to_read, into_level_2, as_data = map(_INDEX, (0, 2, 1))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, to_read, into_level_2, as_data])

    return types.void(array, types.int64), lower


@_intrinsic
def gather(_: Any, array: Any, offset: Any, steps: Any) -> Typed:
    """The elements at offset + steps. Plain loads beat the gather instruction on most CPUs."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base = _address(context, builder, array, values)
        vector = ir.Constant(context.get_value_type(signature.return_type), ir.Undefined)
        for number in map(_INDEX, range(WIDTH)):
            address = builder.gep(base, [builder.extract_element(values[2], number)])
            vector = builder.insert_element(vector, builder.load(address), number)
        return vector

    return LanesType(array.dtype)(array, types.int64, steps), lower


@_intrinsic
def gather_four(_: Any, array: Any, offset: Any, steps: Any) -> Typed:
    """`gather` at four offsets in a row, from a quarter of the loads: 4 × 4 blocks, transposed."""
    result = types.UniTuple(LanesType(array.dtype), 4)

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        base = _address(context, builder, array, values)
        four = ir.VectorType(context.get_value_type(array.dtype), 4).as_pointer()

        def shuffled(left: Any, right: Any, picks: list[int]) -> Any:
            return builder.shuffle_vector(left, right, ir.VectorType(_INDEX, len(picks))(picks))

        def joined(lanes: range) -> Any:
            if len(lanes) == 1:
                address = builder.gep(base, [builder.extract_element(values[2], _INDEX(lanes[0]))])
                return builder.load(builder.bitcast(address, four), align=1)
            half = len(lanes) // 2
            return shuffled(joined(lanes[:half]), joined(lanes[half:]), list(range(8 * half)))

        def in_fours(left: Any, right: Any, *pattern: int) -> Any:
            return shuffled(left, right, [at + p for at in range(0, WIDTH, 4) for p in pattern])

        a, b, c, d = (joined(range(first, WIDTH, 4)) for first in range(4))
        columns = []
        for first in 0, 2:
            pattern = first, WIDTH + first, first + 1, WIDTH + first + 1
            upper, lower = in_fours(a, b, *pattern), in_fours(c, d, *pattern)
            columns += [in_fours(upper, lower, p, p + 1, WIDTH + p, WIDTH + p + 1) for p in (0, 2)]
        return context.make_tuple(builder, result, columns)

    return result(array, types.int64, steps), lower


@_intrinsic
def store(_: Any, array: Any, offset: Any, lanes: Any, count: Any) -> Typed:
    """Store no more than the first `count` lanes."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
        address, vector, count = _address(context, builder, array, values), values[2], values[3]
        if array.dtype == types.boolean:
            vector = builder.zext(vector, ir.VectorType(ir.IntType(8), WIDTH))
        # Masked stores are slow before AVX-512, so whole ones go the plain way.
        with builder.if_else(builder.icmp_signed("<", count, count.type(WIDTH))) as (part, whole):
            with part:
                arguments = [vector, address, _INDEX(1), _first(builder, count)]
                name = f"llvm.masked.store.{_suffix(vector.type)}.p0"
                _call(builder, name, ir.VoidType(), arguments)
            with whole:
                builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=1)

    return types.void(array, types.int64, LanesType(array.dtype), types.int64), lower


def _writing_floats(adds: bool) -> Callable[..., Any]:
    """Store a tuple of floats at an offset, or add it to what is there, as one vector."""

    def write(_: Any, array: Any, offset: Any, floats: Any) -> Typed:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
            vector = ir.Constant(ir.VectorType(ir.DoubleType(), len(floats)), ir.Undefined)
            for place, value in enumerate(cgutils.unpack_tuple(builder, values[2])):
                vector = builder.insert_element(vector, value, _INDEX(place))
            address = _address(context, builder, array, values)
            address = builder.bitcast(address, vector.type.as_pointer())
            if adds:
                vector = builder.fadd(builder.load(address, align=1), vector)
            builder.store(vector, address, align=1)

        return types.void(array, types.int64, types.UniTuple(types.float64, len(floats))), lower

    return _intrinsic(write)


store_floats, add_floats = _writing_floats(adds=False), _writing_floats(adds=True)
