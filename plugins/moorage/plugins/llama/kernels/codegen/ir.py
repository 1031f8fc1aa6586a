"""LLVM IR, written as Python expressions. Running such code emits it into the function that is being built.

Integers are signed. A Python number takes the type of the other operand, and a scalar beside a vector is
repeated in every lane. A pointer counts bytes.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partialmethod, wraps
from typing import Any, ParamSpec, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any
Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"


class _BFloatType(ir.Type):  # type: ignore[misc]
    """llvmlite has no class for it."""

    width = 16

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloatType()
BOOL, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32, POINTER, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()
CACHE_LINE = 64

_P = ParamSpec("_P")
_builder: ContextVar[Any] = ContextVar("builder")


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


class Value:
    def __init__(self, raw: Any) -> None:
        self._raw = raw

    @property
    def raw(self) -> Any:
        return self._raw

    @property
    def type(self) -> Type:
        return self._raw.type

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return self.type.count if isinstance(self.type, ir.VectorType) else 0

    @property
    def element(self) -> Type:
        return self.type.element if self.lanes else self.type

    @property
    def is_float(self) -> bool:
        return self.element in (F16, F32)

    def __bool__(self) -> bool:
        raise TypeError("A value is not known until the kernel runs. Use `when` or `select`.")

    def __add__(self, other: Operand) -> "Value":
        if self.type == POINTER:
            return Value(_builder.get().gep(self.raw, [as_value(other).to(I64).raw], source_etype=I8))
        return self._binary("add", "fadd", other)

    def __radd__(self, other: float) -> "Value":
        return self + other

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("sub", "fsub", other)

    def __rsub__(self, other: float) -> "Value":
        return constant(self.type, other) - self

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mul", "fmul", other)

    def __rmul__(self, other: float) -> "Value":
        return self * other

    def __neg__(self) -> "Value":
        return self * -1

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("", "fdiv", other)

    def __rtruediv__(self, other: float) -> "Value":
        return constant(self.type, other) / self

    def __floordiv__(self, other: Index) -> "Value":
        """Of numbers that are not negative, as is `%`."""
        return self._binary("udiv", "", other)

    def __rfloordiv__(self, other: int) -> "Value":
        return constant(self.type, other) // self

    def __mod__(self, other: Index) -> "Value":
        return self._binary("urem", "", other)

    def __and__(self, other: Index) -> "Value":
        return self._binary("and_", "", other)

    def __or__(self, other: Index) -> "Value":
        return self._binary("or_", "", other)

    def __xor__(self, other: Index) -> "Value":
        return self._binary("xor", "", other)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __lshift__(self, bits: Index) -> "Value":
        return self._binary("shl", "", bits)

    def __rshift__(self, bits: Index) -> "Value":
        """It shifts zeros in."""
        return self._binary("lshr", "", bits)

    def signed_shift(self, bits: int) -> "Value":
        """To the right, keeping the sign."""
        return self._binary("ashr", "", bits)

    def _binary(self, on_integers: str, on_floats: str, other: Operand) -> "Value":
        left, right = _alike(self, other)
        return Value(
            getattr(_builder.get(), on_floats if self.is_float else on_integers)(left.raw, right.raw)
        )

    def _compare(self, relation: str, other: Operand) -> "Value":
        """False where either is NaN."""
        left, right = _alike(self, other)
        builder = _builder.get()
        return Value(
            (builder.fcmp_ordered if self.is_float else builder.icmp_signed)(relation, left.raw, right.raw)
        )

    __lt__ = partialmethod(_compare, "<")
    __le__ = partialmethod(_compare, "<=")
    __gt__ = partialmethod(_compare, ">")
    __ge__ = partialmethod(_compare, ">=")

    def equals(self, other: Operand) -> "Value":
        return self._compare("==", other)

    @property
    def is_null(self) -> "Value":
        return self.address.equals(0)

    @property
    def address(self) -> "Value":
        return Value(_builder.get().ptrtoint(self.raw, I64))

    def to(self, element: Type) -> "Value":
        """The same number in another type, lane by lane."""
        if element == self.element:
            return self
        if self.is_float:
            cast = {F32: "fpext", F16: "fptrunc"}.get(element, "fptosi")
        elif element == F32:
            cast = "sitofp"
        else:
            cast = (
                "trunc" if element.width < self.element.width else "zext" if self.element == BOOL else "sext"
            )
        return Value(
            getattr(_builder.get(), cast)(self.raw, vector(element, self.lanes) if self.lanes else element)
        )

    def view(self, element: Type) -> "Value":
        """The same bits as another type, in however many lanes they then fill."""
        lanes = self.lanes * _bits(self.element) // _bits(element)
        return Value(_builder.get().bitcast(self.raw, vector(element, lanes) if lanes else element))

    def splat(self, lanes: int) -> "Value":
        first = _builder.get().insert_element(vector(self.type, 1)(ir.Undefined), self.raw, I32(0))
        return shuffle(Value(first), Value(first), [0] * lanes)

    def lane(self, index: int) -> "Value":
        return Value(_builder.get().extract_element(self.raw, I32(index)))

    def split(self, lanes: int) -> list["Value"]:
        return [shuffle(self, self, range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def load(self, kind: Type, index: Index = 0) -> "Value":
        """Item `index` of the array of `kind` that this points at. It need not be aligned."""
        return Value(_builder.get().load((self + index * size_of(kind)).raw, typ=kind, align=1))

    def store(self, value: "Value", index: Index = 0) -> None:
        _builder.get().store(value.raw, (self + index * size_of(value.type)).raw, align=1)


class Variable(Value):
    """A value that can be set again. Each use reads what it holds at that point."""

    def __init__(self, initial: Operand) -> None:
        super().__init__(as_value(initial).raw)
        builder = _builder.get()
        with builder.goto_entry_block():
            builder.position_at_start(builder.block)
            self._slot = builder.alloca(self.type)
        builder.store(self._raw, self._slot)

    @property
    def raw(self) -> Any:
        return _builder.get().load(self._slot)

    def set(self, value: Operand) -> None:
        _builder.get().store(as_value(value, self.type).raw, self._slot)


def constant(kind: Type, number: float | Sequence[int]) -> Value:
    if kind == POINTER:
        return Value(kind(None))
    if isinstance(kind, ir.VectorType):
        return Value(kind(list(number) if isinstance(number, Sequence) else [number] * kind.count))
    return Value(kind(number))


def as_value(operand: Operand, kind: Type = I64) -> Value:
    return operand if isinstance(operand, Value) else constant(kind, operand)


def size_of(kind: Type) -> int:
    return int(kind.count * size_of(kind.element) if isinstance(kind, ir.VectorType) else _bits(kind) // 8)


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    left, right = _alike(chosen, otherwise)
    return Value(_builder.get().select(condition.raw, left.raw, right.raw))


def minimum(left: Operand, right: Operand) -> Value:
    """`right` where either is NaN, as x86 has it."""
    left, right = _alike(left, right)
    return select(left < right, left, right)


def maximum(left: Operand, right: Operand) -> Value:
    """`right` where either is NaN."""
    left, right = _alike(left, right)
    return select(left > right, left, right)


def ceil_div(number: Value, divisor: Index) -> Value:
    return (number + divisor - 1) // divisor


def round_up(number: Value, step: int) -> Value:
    return ceil_div(number, step) * step


def fma(left: Value, right: Operand, addend: Operand) -> Value:
    """`left * right + addend`, rounded once. No other product and sum is ever fused."""
    operands = left, _alike(left, right)[1], _alike(left, addend)[1]
    return call(f"llvm.fma.v{left.lanes}f32" if left.lanes else "llvm.fma.f32", left.type, *operands)


def sqrt(value: Value) -> Value:
    return call(f"llvm.sqrt.v{value.lanes}f32" if value.lanes else "llvm.sqrt.f32", value.type, value)


def shuffle(left: Value, right: Value, lanes: Sequence[int]) -> Value:
    """`right`'s lanes are numbered on from `left`'s."""
    return Value(_builder.get().shuffle_vector(left.raw, right.raw, vector(I32, len(lanes))(list(lanes))))


def concatenate(parts: Sequence[Value]) -> Value:
    """Of a power of two of vectors."""
    if len(parts) == 1:
        return parts[0]
    left, right = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return shuffle(left, right, range(2 * left.lanes))


def reduce_lanes(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """Always in the same order, half against half."""
    while value.lanes > 1:
        value = combine(*value.split(value.lanes // 2))
    return value.lane(0)


def call(name: str, result: Type, *arguments: Value) -> Value:
    """An intrinsic, or a function of the process into which the kernel is loaded."""
    module = _builder.get().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    callee = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(_builder.get().call(callee, [argument.raw for argument in arguments]))


def pinned(value: Value, register_class: str) -> Value:
    """The same value, which the optimiser must compute here and cannot see through."""
    signature = ir.FunctionType(value.type, [value.type])
    return Value(_builder.get().asm(signature, "", f"={register_class},0", [value.raw], side_effect=False))


def prefetch(pointer: Value, *, level: int) -> None:
    """Into that level of cache. The address need not be valid."""
    call("llvm.prefetch.p0", VOID, pointer, *(constant(I32, flag) for flag in (0, 4 - level, 1)))


def touch(pointer: Value) -> None:
    """Read a byte that nothing needs, and so wait for its line of cache."""
    _builder.get().load_atomic(pointer.raw, "monotonic", 1, typ=I8)


def copy_bytes(target: Value, source: Value, size: Index) -> None:
    call("llvm.memcpy.p0.p0.i64", VOID, target, source, as_value(size), constant(BOOL, 0))


def clear_bytes(target: Value, size: Index) -> None:
    call("llvm.memset.p0.i64", VOID, target, constant(I8, 0), as_value(size), constant(BOOL, 0))


def atomic_load(pointer: Value) -> Value:
    return Value(_builder.get().load_atomic(pointer.raw, "monotonic", 8, typ=I64))


def atomic_add(pointer: Value, amount: Value) -> Value:
    """Return what was there before."""
    return Value(_builder.get().atomic_rmw("add", pointer.raw, amount.raw, "monotonic"))


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with _builder.get().if_then(condition.raw):
        yield


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    builder = _builder.get()
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, done)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(done)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """As `range`, but in the kernel: the body of a `for` over this is emitted once. Never `break` from it."""
    counter = Variable(start)
    with repeat_while(lambda: counter < stop):
        yield Value(counter.raw)
        counter.set(counter + step)


class Module:
    def __init__(self) -> None:
        self.raw = ir.Module()
        self.raw.subroutines = {}

    def export(self, name: str, pointers: int, body: Callable[..., Value]) -> None:
        """Define a function that takes so many pointers, and returns a 64-bit integer."""
        function = ir.Function(self.raw, ir.FunctionType(I64, [POINTER] * pointers), name)
        with _building(function) as builder:
            builder.ret(body(*map(Value, function.args)).to(I64).raw)


def subroutine(body: Callable[_P, None]) -> Callable[_P, None]:
    """Emit `body` as a function of its own, once for each set of its arguments that are not `Value`s."""

    @wraps(body)
    def emit_call(*arguments: Any) -> None:
        module = _builder.get().module
        values = [argument.raw for argument in arguments if isinstance(argument, Value)]
        key: Hashable = body, *(each.type if isinstance(each, Value) else each for each in arguments)
        if key not in module.subroutines:
            signature = ir.FunctionType(VOID, [value.type for value in values])
            function = ir.Function(module, signature, module.get_unique_name(body.__name__))
            function.linkage = "internal"
            function.attributes.add("noinline")
            module.subroutines[key] = function
            with _building(function) as builder:
                parameters = map(Value, function.args)
                body(*(next(parameters) if isinstance(each, Value) else each for each in arguments))  # type: ignore[call-arg,arg-type]
                builder.ret_void()
        _builder.get().call(module.subroutines[key], values)

    return emit_call  # type: ignore[return-value]


@contextmanager
def _building(function: Any) -> Iterator[Any]:
    function.attributes.add("nounwind")
    token = _builder.set(ir.IRBuilder(function.append_basic_block()))
    try:
        yield _builder.get()
    finally:
        _builder.reset(token)


def _alike(left: Operand, right: Operand) -> tuple[Value, Value]:
    left = as_value(left, right.type if isinstance(right, Value) else I64)
    right = as_value(right, left.type)
    if left.lanes == right.lanes:
        return left, right
    return (left, right.splat(left.lanes)) if left.lanes else (left.splat(right.lanes), right)


def _bits(element: Type) -> int:
    return {F16: 16, F32: 32, POINTER: 64}.get(element) or int(element.width)
