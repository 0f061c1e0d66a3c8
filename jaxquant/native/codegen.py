"""Writes LLVM IR with Python's operators and `with` blocks.

A kernel is an ordinary Python function that runs once, to emit code. Python's loops and
conditions unroll and specialize it; `Function.loop` and `Function.when` stay in the result.
Pointers count in bytes.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from llvmlite import ir

i1, i8, i16, i32, i64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
f32, pointer, void = ir.FloatType(), ir.PointerType(), ir.VoidType()
integer, vector = ir.IntType, ir.VectorType


def element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, vector) else kind


def size_of(kind: ir.Type) -> int:
    if isinstance(kind, vector):
        return kind.count * size_of(kind.element)
    return 4 if kind == f32 else 8 if kind == pointer else kind.width // 8


def _arithmetic(on_ints: str, on_floats: str = "", swap: bool = False) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        a, b = self.f.unify(other, self) if swap else self.f.unify(self, other)
        name = on_floats if element(a.type) == f32 else on_ints
        return self.f.emit(name, a, b)

    return method


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        a, b = self.f.unify(self, other)
        return self.f.emit(
            "fcmp_ordered" if element(a.type) == f32 else "icmp_signed", symbol, a, b
        )

    return method


class Value:
    """A scalar, vector or pointer. Integers are signed, except that `>>` shifts in zeros."""

    def __init__(self, f: "Function", raw: ir.Value) -> None:
        self.f, self.raw, self.type = f, raw, raw.type

    def __add__(self, other: Any) -> "Value":
        if self.type == pointer:
            offset = self.f.value(other).raw
            return Value(self.f, self.f.builder.gep(self.raw, [offset], source_etype=i8))
        return self.__radd__(other)

    __radd__ = _arithmetic("add", "fadd")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __rfloordiv__ = _arithmetic("udiv", swap=True)
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known until it runs. Use Function.when.")

    def load(self, kind: ir.Type, mask: "Value | None" = None) -> "Value":
        """Lanes outside `mask` are zero, and their memory is not touched."""
        if mask is not None:
            zeros = self.f.value(0, kind)
            return self.f.masked("load", kind, self, mask, zeros)
        return self.f.emit("load", self, align=1, typ=kind)

    def store(self, value: "Value", mask: "Value | None" = None) -> None:
        if mask is not None:
            self.f.masked("store", void, value, self, mask)
        else:
            self.f.emit("store", value, self, align=1)

    def load_apart(self, kind: ir.VectorType, step: int, mask: "Value | None" = None) -> "Value":
        """`load` of lanes that lie `step` bytes apart."""
        if step == size_of(kind.element):
            return self.load(kind, mask)
        if step == 0:
            return self.load(kind.element).splat(kind.count)
        return self.f.intrinsic(
            "masked.gather", kind, *self._apart(kind, step, mask), self.f.value(0, kind)
        )

    def store_apart(self, value: "Value", step: int, mask: "Value | None" = None) -> None:
        if step == size_of(value.type.element):
            self.store(value, mask)
        else:
            self.f.intrinsic("masked.scatter", void, value, *self._apart(value.type, step, mask))

    def _apart(self, kind: ir.VectorType, step: int, mask: "Value | None") -> list["Value"]:
        """The addresses, alignment and mask of a gather or a scatter."""
        f, lanes = self.f, kind.count
        addresses = f.join([self + lane * step for lane in range(lanes)])
        return [addresses, f.value(1, i32), f.value(1, vector(i1, lanes)) if mask is None else mask]

    def prefetch(self, level: int = 1) -> None:
        """Asks for this line in a level of the cache. Any address will do."""
        read, keep, data = (self.f.value(flag, i32) for flag in (0, 4 - level, 1))
        self.f.intrinsic("prefetch", void, self, read, keep, data)

    def to(self, scalar: ir.Type, signed: bool = True) -> "Value":
        """Converts each integer lane to a float or another width."""
        kind = vector(scalar, self.type.count) if isinstance(self.type, vector) else scalar
        if kind == self.type:
            return self
        if scalar == f32:
            return self.f.emit("sitofp", self, kind)
        widen = "sext" if signed else "zext"
        return self.f.emit(
            "trunc" if scalar.width < element(self.type).width else widen, self, kind
        )

    def view(self, scalar: ir.Type) -> "Value":
        """The same bits, as lanes of another type."""
        lanes = size_of(self.type) // size_of(scalar)
        kind = vector(scalar, lanes) if isinstance(self.type, vector) else scalar
        return self.f.emit("bitcast", self, kind)

    def pick(self, lanes: Sequence[int], more: "Value | None" = None) -> "Value":
        """Lanes of this vector, followed by those of `more`."""
        order = vector(i32, len(lanes))(list(lanes))
        return self.f.emit("shuffle_vector", self, self if more is None else more, order)

    def choose(self, options: Sequence["Value"]) -> "Value":
        """In each lane, the option that this integer numbers. There are a power of two."""
        for bit in range(len(options).bit_length() - 1):
            is_set = self << element(self.type).width - 1 - bit < 0
            options = [self.f.select(is_set, b, a) for a, b in zip(options[::2], options[1::2])]
        return options[0]

    def lanes(self) -> list["Value"]:
        return [self.f.emit("extract_element", self, i32(i)) for i in range(self.type.count)]

    def splat(self, lanes: int) -> "Value":
        single = self.f.emit("insert_element", vector(self.type, 1)(None), self, i32(0))
        return single.pick([0] * lanes)

    def apply(self, intrinsic: str) -> "Value":
        """An LLVM function of one float, such as `floor` or `roundeven`, on each lane."""
        return self.f.intrinsic(intrinsic, self.type, self)

    def sum(self) -> "Value":
        """The sum of float lanes."""
        return self._fold(operator.add)

    def largest(self) -> "Value":
        """The largest of float lanes. A NaN may be passed over."""
        return self._fold(self.f.maximum)

    def _fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        if (half := self.type.count // 2) == 0:
            return self.lanes()[0]
        return combine(self.pick(range(half)), self.pick(range(half, 2 * half)))._fold(combine)

    def reduce(self, operation: str) -> "Value":
        return self.f.intrinsic(f"vector.reduce.{operation}", self.type.element, self)


class Variable:
    """A value that loops and conditions may change. LLVM keeps it in a register if it can."""

    def __init__(self, initial: Value) -> None:
        self._type, self._address = initial.type, initial.f.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._address.load(self._type)

    @value.setter
    def value(self, new: Value) -> None:
        self._address.store(self._address.f.value(new, self._type))


class Function:
    """A function being written. Its body ends with `finish`."""

    def __init__(
        self, module: ir.Module, name: str, arguments: Sequence[ir.Type], result: ir.Type = void
    ) -> None:
        self.module = module
        self._function = ir.Function(module, ir.FunctionType(result, arguments), name)
        self._function.attributes.add("noinline")
        self._function.attributes.add("nounwind")
        self._function.attributes.alignstack = 64  # Or spilled vectors straddle cache lines.
        self._stack = ir.IRBuilder(self._function.append_basic_block())
        self.builder = ir.IRBuilder(self._function.append_basic_block())
        self._stack.position_before(self._stack.branch(self.builder.block))
        self.arguments = [Value(self, argument) for argument in self._function.args]

    def emit(self, instruction: str, *operands: Any, **options: Any) -> Value:
        raw = (operand.raw if isinstance(operand, Value) else operand for operand in operands)
        return Value(self, getattr(self.builder, instruction)(*raw, **options))

    def value(self, x: Any, kind: ir.Type = i64) -> Value:
        """A Python number as a constant of type `kind`, or a `Value`, splat if `kind` is wider."""
        if isinstance(x, Value):
            is_narrower = isinstance(kind, vector) and not isinstance(x.type, vector)
            return x.splat(kind.count) if is_narrower else x
        x = float(x) if element(kind) == f32 else x
        return Value(self, kind([x] * kind.count if isinstance(kind, vector) else x))

    def unify(self, *operands: Any) -> list[Value]:
        kinds = [x.type for x in operands if isinstance(x, Value)]
        kind = max(kinds, key=lambda kind: isinstance(kind, vector), default=i64)
        return [self.value(x, kind) for x in operands]

    def allocate(self, kind: ir.Type, count: int = 1) -> Value:
        """Stack memory, which lives until the function returns."""
        address = self._stack.alloca(kind, count)
        address.type, address.align = pointer, 64 if size_of(kind) * count >= 64 else None
        return Value(self, address)

    def symbol(self, name: str, result: ir.Type = void, arguments: Sequence[ir.Type] = ()) -> Value:
        """The address of a function of this module, or else of the process."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, arguments), name)
        return Value(self, ir.FormattedConstant(pointer, self.module.globals[name].get_reference()))

    def text(self, text: str) -> Value:
        """The address of a C string."""
        data = bytearray(text.encode() + b"\0")
        kind, name = ir.ArrayType(i8, len(data)), self.module.get_unique_name("text")
        constant = ir.GlobalVariable(self.module, kind, name)
        constant.initializer, constant.linkage = kind(data), "internal"
        return self.symbol(name)

    def call(self, target: Value | str, result: ir.Type, *operands: Any) -> Value:
        values = [self.value(operand) for operand in operands]
        kinds = [value.type for value in values]
        if isinstance(target, str):
            target = self.symbol(target, result, kinds)
        callee = ir.FormattedConstant(ir.FunctionType(result, kinds).as_pointer(), "")
        callee.get_reference = target.raw.get_reference
        callee.function_type = callee.type.pointee
        return self.emit("call", callee, [value.raw for value in values])

    def intrinsic(self, name: str, result: ir.Type, *operands: Value) -> Value:
        # LLVM works out the type suffix of a name itself; ours only has to be unique.
        types = "".join(filter(str.isalnum, str([str(operand.type) for operand in operands])))
        return self.call(f"llvm.{name}.{types}", result, *operands)

    def masked(self, access: str, result: ir.Type, *operands: Value) -> Value:
        """Narrow masked lanes take a branch for each on most processors, so they get a function."""
        is_load, types = access == "load", [operand.type for operand in operands]
        kind = result if is_load else types[0]

        def emit(f: Function, operands: Sequence[Value]) -> Value:
            split, alignment = 1 if is_load else 2, f.value(1, i32)
            return f.intrinsic(
                f"masked.{access}", result, *operands[:split], alignment, *operands[split:]
            )

        if kind.element not in (i8, i16):
            return emit(self, operands)
        if (name := f"masked_{access}_{kind.count}{kind.element}") not in self.module.globals:
            f = Function(self.module, name, types, result)
            value = emit(f, f.arguments)
            f.finish(value if is_load else None)
        return self.call(name, result, *operands)

    def assembly(self, code: str, constraints: str, result: Any, *operands: Value) -> Value:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        return self.emit("asm", signature, code, constraints, [x.raw for x in operands], False)

    def select(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        return self.emit("select", condition, *self.unify(if_true, if_false))

    def minimum(self, a: Any, b: Any) -> Value:
        """The lesser, or `b` if either is NaN."""
        a, b = self.unify(a, b)
        return self.select(a < b, a, b)

    def maximum(self, a: Any, b: Any) -> Value:
        """The greater, or `b` if either is NaN."""
        a, b = self.unify(a, b)
        return self.select(a > b, a, b)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Value:
        a, b, c = self.unify(a, b, c)
        return self.intrinsic("fmuladd", a.type, a, b, c)

    def copy(self, target: Value, source: Value, size: Value) -> None:
        self.call("memcpy", pointer, target, source, size)

    def fill(self, target: Value, byte: Value, size: Value) -> None:
        self.call("memset", pointer, target, byte, size)

    def join(self, lanes: Sequence[Value]) -> Value:
        """A vector of these scalars."""
        joined = lanes[0].splat(len(lanes))
        for i, lane in enumerate(lanes):
            joined = self.emit("insert_element", joined, lane, i32(i))
        return joined

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, vector(i32, lanes)(list(range(lanes))))

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the lanes below `count`."""
        return self.lane_numbers(lanes) < self.maximum(self.minimum(count, lanes), 0).to(i32)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def either(
        self, condition: Value, if_true: Callable[[], None], if_false: Callable[[], None]
    ) -> None:
        with self.builder.if_else(condition.raw) as branches:
            for branch, write in zip(branches, (if_true, if_false)):
                with branch:
                    write()

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        counter = Variable(self.value(start))
        with self.loop_while(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def over_lanes(self, start: Any, stop: Any, lanes: int, write: Callable[..., None]) -> None:
        """Calls `write(first, mask)` for every `lanes` positions. Only the last has a mask."""
        whole = start + self.value(stop - start) // lanes * lanes
        with self.loop(start, whole, lanes) as first:
            write(first, None)
        with self.when(whole < stop):
            write(whole, self.first_lanes(stop - whole, lanes))

    def over_blocks(self, start: Value, stop: Value, size: int, write: Callable[..., None]) -> None:
        """Calls `write(first, count)` for whole blocks, then for powers of two that are left."""
        first = Variable(start)
        for count in (size, *(1 << i for i in reversed(range((size - 1).bit_length())))):
            with self.loop_while(partial(lambda n: first.value + n <= stop, count)):
                write(first.value, count)
                first.value += count

    def finish(self, result: Value | None = None) -> None:
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.raw)


def reserve(module: ir.Module, name: str, size: int) -> None:
    """Zeroed memory that lives as long as the module. `Function.symbol` finds it."""
    memory = ir.GlobalVariable(module, ir.ArrayType(i8, size), name)
    memory.initializer, memory.align, memory.linkage = memory.value_type(None), 128, "internal"


def ceil_div(a: Any, b: Any) -> Any:
    """For Python integers and kernel values alike."""
    return (a + (b - 1)) // b
