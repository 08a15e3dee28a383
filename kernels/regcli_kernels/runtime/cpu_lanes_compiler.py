"""Teaches Numba the functions and operators of `cpu_lanes`, as LLVM's vector instructions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model
from numba.np.arrayobj import populate_array

from regcli_kernels.runtime import cpu_lanes as lanes
from regcli_kernels.runtime.cpu_lanes import WIDTH

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_ELEMENTS = {types.float32: ir.FloatType(), types.int32: _I32, types.boolean: ir.IntType(1)}
_OTHER = {types.float32: types.int32, types.int32: types.float32}
_CACHE_LINE = 64  # bytes


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.llvm = ir.VectorType(_ELEMENTS[dtype], WIDTH)
        super().__init__(f"{dtype}x{WIDTH}")


register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


class Call:
    """One call that is being compiled: its arguments' types and values, and where its code goes."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        self.kinds, self.result, self.values = signature.args, signature.return_type, values
        self.lanes = _lanes_among(self.kinds)
        self.is_float = self.lanes.dtype == types.float32

    def scalar(self, place: int, kind: Any) -> Any:
        return self.context.cast(self.builder, self.values[place], self.kinds[place], kind)

    def vector(self, place: int, kind: Lanes | None = None) -> Any:
        """The argument, repeated in every lane if it is a plain number."""
        if isinstance(self.kinds[place], Lanes):
            return self.values[place]
        kind = kind or self.lanes
        one = self.builder.insert_element(kind.llvm(None), self.scalar(place, kind.dtype), _I32(0))
        return self.pick(one, [0] * WIDTH)

    def pick(self, vector: Any, places: Any, second: Any = None) -> Any:
        chosen = ir.Constant(ir.VectorType(_I32, len(places)), list(places))
        return self.builder.shuffle_vector(vector, second or vector, chosen)

    def item(self, place: int, kind: Lanes) -> Any:
        """A pointer to lanes, from the contiguous array at this argument and the index after it."""
        builder, model = self.builder, self.context.data_model_manager[self.kinds[place]]
        offset = self.scalar(place + 1, types.intp)
        for axis in range(1, len(self.kinds) - place - 1):
            size = builder.extract_value(
                self.values[place], [model.get_field_position("shape"), axis]
            )
            offset = builder.add(
                builder.mul(offset, size), self.scalar(place + 1 + axis, types.intp)
            )
        item = builder.gep(model.get(builder, self.values[place], "data"), [offset])
        return self.builder.bitcast(item, kind.llvm.as_pointer())

    def intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        prototype = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, prototype, f"llvm.{name}")
        return self.builder.call(function, arguments)

    def compare(self, symbol: str, one: Any, other: Any) -> Any:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return compare(symbol, one, other)

    def word(self, mask: Any) -> Any:
        return self.builder.zext(self.builder.bitcast(mask, ir.IntType(mask.type.count)), _I64)

    def has(self, feature: str) -> bool:
        *_, features = self.context.codegen().magic_tuple()
        return f"+{feature}" in features.split(",")


def _lanes_among(kinds: Any) -> Lanes:
    """The type of the last lanes, which are the values where there is a mask too."""
    return next((kind for kind in kinds[::-1] if isinstance(kind, Lanes)), Lanes(types.float32))


Emitter = Callable[[Call], Any]


def emits(function: Any, result: Callable[..., Any], *forms: Any) -> Callable[[Emitter], None]:
    """`result` maps the arguments' types to the result's. An operator needs its `forms`."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, kinds: Any, _keywords: Any) -> Any:
            kinds = [types.unliteral(kind) for kind in kinds]
            ours = not forms or any(isinstance(kind, Lanes) for kind in kinds)
            return result(*kinds)(*kinds) if ours else None

    infer_global(function, types.Function(Template))

    def register(emit: Emitter) -> None:
        for form in forms or [(types.VarArg(types.Any),)]:
            lower_builtin(function, *form)(lambda *arguments: emit(Call(*arguments)))

    return register


def _same(*kinds: Any) -> Lanes:
    return _lanes_among(kinds)


def _mask(*_: Any) -> Lanes:
    return Lanes(types.boolean)


_BINARY = (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)
# The names of LLVM's instructions, for floats and for integers.
_ARITHMETIC = {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", ""),
    "and": ("", "and_"),
    "or": ("", "or_"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}


def _arithmetic(instructions: tuple[str, str], call: Call) -> Any:
    return getattr(call.builder, instructions[not call.is_float])(call.vector(0), call.vector(1))


def _comparison(symbol: str, call: Call) -> Any:
    return call.compare(symbol, call.vector(0), call.vector(1))


def _extreme(symbol: str, call: Call) -> Any:
    one, other = call.vector(0), call.vector(1)
    return call.builder.select(call.compare(symbol, one, other), one, other)


for _name, _instructions in _ARITHMETIC.items():
    for _form in (f"__{_name}__", f"__i{_name}__"):
        emits(getattr(operator, _form), _same, *_BINARY)(
            functools.partial(_arithmetic, _instructions)
        )
for _name, _symbol in _COMPARISONS.items():
    emits(getattr(operator, _name), _mask, *_BINARY)(functools.partial(_comparison, _symbol))
emits(lanes.minimum, _same)(functools.partial(_extreme, "<"))
emits(lanes.maximum, _same)(functools.partial(_extreme, ">"))


def _function(name: str, call: Call) -> Any:
    return call.intrinsic(f"{name}.v{WIDTH}f32", call.lanes.llvm, *call.values)


emits(abs, _same, (Lanes,))(functools.partial(_function, "fabs"))
emits(lanes.sqrt, _same)(functools.partial(_function, "sqrt"))
emits(lanes.floor, _same)(functools.partial(_function, "floor"))


@emits(lanes.scratch, lambda shape, dtype: types.Array(dtype.dtype, len(shape), "C"))
def _scratch(call: Call) -> Any:
    context, builder = call.context, call.builder
    shape = cgutils.unpack_tuple(builder, call.values[0])
    item = context.get_data_type(call.result.dtype)
    memory = builder.alloca(item, functools.reduce(builder.mul, shape))
    memory.align = _CACHE_LINE
    return array_at(context, builder, call.result, memory, shape)


def array_at(
    context: Any, builder: Any, kind: Any, data: Any, shape: Any, strides: Any = None
) -> Any:
    """An array that owns no memory. It is contiguous unless it has `strides`."""
    item_size = _I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = strides or [
        functools.reduce(builder.mul, shape[k + 1 :], item_size) for k in range(len(shape))
    ]
    array = context.make_array(kind)(context, builder)
    populate_array(array, data, shape, strides, item_size, meminfo=None)
    return array._getvalue()


@emits(lanes.load, lambda array, *_: Lanes(array.dtype))
def _load(call: Call) -> Any:
    return call.builder.load(call.item(0, call.result), align=4)


@emits(lanes.store, lambda *_: types.none)
def _store(call: Call) -> Any:
    call.builder.store(call.values[0], call.item(1, call.lanes), align=4)
    return call.context.get_dummy_value()


@emits(lanes.splat, lambda one: Lanes(types.float32 if one in types.real_domain else types.int32))
def _splat(call: Call) -> Any:
    return call.vector(0, call.result)


@emits(lanes.numbers, lambda: Lanes(types.int32))
def _numbers(call: Call) -> Any:
    return ir.Constant(call.result.llvm, list(range(WIDTH)))


@emits(lanes.where, _same)
def _where(call: Call) -> Any:
    return call.builder.select(call.values[0], call.vector(1), call.vector(2))


@emits(lanes.to_int, lambda _: Lanes(types.int32))
def _to_int(call: Call) -> Any:
    return call.builder.fptosi(call.values[0], call.result.llvm)


@emits(lanes.to_float, lambda _: Lanes(types.float32))
def _to_float(call: Call) -> Any:
    return call.builder.sitofp(call.values[0], call.result.llvm)


@emits(lanes.reinterpreted, lambda values: Lanes(_OTHER[values.dtype]))
def _reinterpreted(call: Call) -> Any:
    return call.builder.bitcast(call.values[0], call.result.llvm)


@emits(lanes.total, lambda values: values.dtype)
def _total(call: Call) -> Any:
    add = call.builder.fadd if call.is_float else call.builder.add
    (values,) = call.values
    while values.type.count > 1:
        half = values.type.count // 2
        values = add(call.pick(values, range(half)), call.pick(values, range(half, 2 * half)))
    return call.builder.extract_element(values, _I32(0))


@emits(lanes.least, lambda values: values.dtype)
def _least(call: Call) -> Any:
    return call.intrinsic(f"vector.reduce.smin.v{WIDTH}i32", _I32, *call.values)


@emits(lanes.bits, lambda _: types.int64)
def _bits(call: Call) -> Any:
    return call.word(call.values[0])


@emits(lanes.count, lambda _: types.int64)
def _count(call: Call) -> Any:
    return call.builder.ctpop(call.word(call.values[0]))


@emits(lanes.bit_count, lambda _: types.int64)
def _bit_count(call: Call) -> Any:
    return call.builder.ctpop(call.scalar(0, types.int64))


@emits(lanes.lowest_bit, lambda _: types.int64)
def _lowest_bit(call: Call) -> Any:
    return call.builder.cttz(call.scalar(0, types.int64), cgutils.true_bit)


@emits(lanes.compress, _same)
def _compress(call: Call) -> Any:
    builder, (mask, values) = call.builder, call.values
    if call.has("avx512f"):
        name = f"x86.avx512.mask.compress.v{WIDTH}{'f32' if call.is_float else 'i32'}"
        return call.intrinsic(name, values.type, values, values, mask)
    # LLVM's own form has a branch for each lane. Here every value is written, and only a chosen
    # one is counted.
    memory = cgutils.alloca_once(builder, values.type)
    items = builder.bitcast(memory, values.type.element.as_pointer())
    word, size = call.word(mask), _I64(0)
    for lane in range(WIDTH):
        builder.store(builder.extract_element(values, _I32(lane)), builder.gep(items, [size]))
        size = builder.add(size, builder.and_(builder.lshr(word, _I64(lane)), _I64(1)))
    return builder.load(memory)


@emits(lanes.add_byte_products, _same)
def _add_byte_products(call: Call) -> Any:
    """LLVM finds neither of x86's instructions for this by itself."""
    builder, (sums, one, other) = call.builder, call.values
    if call.has("avx512vnni"):
        return call.intrinsic("x86.avx512.vpdpbusd.512", sums.type, sums, one, other)
    one, other = (builder.bitcast(each, ir.VectorType(_I8, 4 * WIDTH)) for each in (one, other))
    if call.has("avx2"):
        shorts, words = ir.VectorType(_I16, WIDTH), ir.VectorType(_I32, WIDTH // 2)
        halves = []
        for half in (range(2 * WIDTH), range(2 * WIDTH, 4 * WIDTH)):
            factors = call.pick(one, half), call.pick(other, half)
            pairs = call.intrinsic("x86.avx2.pmadd.ub.sw", shorts, *factors)
            halves.append(call.intrinsic("x86.avx2.pmadd.wd", words, pairs, shorts([1] * WIDTH)))
        return builder.add(sums, call.pick(halves[0], range(WIDTH), halves[1]))
    shorts = ir.VectorType(_I16, 4 * WIDTH)
    products = builder.mul(builder.zext(one, shorts), builder.zext(other, shorts))
    even, odd = (call.pick(products, range(k, 4 * WIDTH, 2)) for k in range(2))
    pairs = builder.add(even, odd)
    even, odd = (call.pick(pairs, range(k, 2 * WIDTH, 2)) for k in range(2))
    return builder.add(sums, builder.zext(builder.add(even, odd), sums.type))
