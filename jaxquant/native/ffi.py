"""The structs of XLA's foreign function interface, as in jaxlib's `xla/ffi/api/c_api.h`."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from jax.tree_util import PyTreeDef

from jaxquant._compat import FFI_VERSION
from jaxquant.native.codegen import Function, Value, Variable, i32, i64, pointer

METADATA_EXTENSION = 1
INTERNAL_ERROR = 13
FLOAT32 = 11
# The trait of a handler that only starts GPU work, so that a CUDA graph can record it.
RECORDABLE = 1


def _struct(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


_HEAD: dict[str, Any] = {"struct_size": c_size_t, "extension_start": c_void_p}

Version = _struct("XLA_FFI_Api_Version", **_HEAD, major_version=c_int32, minor_version=c_int32)
Metadata = _struct("XLA_FFI_Metadata", struct_size=c_size_t, api_version=Version, traits=c_int32)
Extension = _struct("extension", struct_size=c_size_t, type=c_int32, next=c_void_p)
MetadataExtension = _struct(
    "XLA_FFI_Metadata_Extension", extension_base=Extension, metadata=c_void_p
)
Buffer = _struct(
    "XLA_FFI_Buffer", **_HEAD, dtype=c_int32, data=c_void_p, rank=c_int64, dims=c_void_p
)
Args = _struct("XLA_FFI_Args", **_HEAD, size=c_int64, types=c_void_p, args=c_void_p)
Rets = _struct("XLA_FFI_Rets", **_HEAD, size=c_int64, types=c_void_p, rets=c_void_p)
CallFrame = _struct(
    "XLA_FFI_CallFrame", **_HEAD, api=c_void_p, ctx=c_void_p, stage=c_int32, args=Args, rets=Rets
)
Api = _struct(
    "XLA_FFI_Api",
    **_HEAD,
    api_version=Version,
    internal_api=c_void_p,
    XLA_FFI_Error_Create=c_void_p,
    _before_destroy=c_void_p,
    XLA_FFI_Error_Destroy=c_void_p,
    _before_stream=c_void_p,
    XLA_FFI_Stream_Get=c_void_p,
    _before_pool=c_void_p * 6,
    XLA_FFI_ThreadPool_Schedule=c_void_p,
    XLA_FFI_ThreadPool_NumThreads=c_void_p,
)
ErrorArgs = _struct("XLA_FFI_Error_Create_Args", **_HEAD, message=c_void_p, errc=c_int32)
StreamArgs = _struct("XLA_FFI_Stream_Get_Args", **_HEAD, ctx=c_void_p, stream=c_void_p)
DestroyArgs = _struct("XLA_FFI_Error_Destroy_Args", **_HEAD, error=c_void_p)
ScheduleArgs = _struct(
    "XLA_FFI_ThreadPool_Schedule_Args", **_HEAD, ctx=c_void_p, task=c_void_p, data=c_void_p
)
NumThreadsArgs = _struct(
    "XLA_FFI_ThreadPool_NumThreads_Args", **_HEAD, ctx=c_void_p, num_threads=c_void_p
)

_IR_TYPES = {c_int32: i32, c_int64: i64, c_size_t: i64, c_void_p: pointer}


class Struct:
    """One of the structs above, at an address in a kernel. Fields are read and set by name."""

    def __init__(self, layout: Any, address: Value) -> None:
        self.layout, self.address = layout, address

    def field(self, name: str) -> Value:
        return self.address + getattr(self.layout, name).offset

    def __getitem__(self, name: str) -> Any:
        kind, address = dict(self.layout._fields_)[name], self.field(name)
        return address.load(_IR_TYPES[kind]) if kind in _IR_TYPES else Struct(kind, address)

    def __setitem__(self, name: str, value: Any) -> None:
        kind = _IR_TYPES[dict(self.layout._fields_)[name]]
        self.field(name).store(self.address.f.value(value, kind))


class Operand:
    """An argument or result of a call: its row-major data, and its shape."""

    def __init__(self, buffers: Value, position: int | Value) -> None:
        self._buffer = Struct(Buffer, (buffers + 8 * position).load(pointer))
        self.data: Value = self._buffer["data"]

    def shape(self, rank: int) -> list[Value]:
        return [(self._buffer["dims"] + 8 * axis).load(i64) for axis in range(rank)]

    def least_bytes(self) -> Value:
        """Its size, counting one byte for each element of any dtype but float32."""
        f = self.data.f
        size = Variable(f.select(self._buffer["dtype"].equals(FLOAT32), 4, 1))
        with f.loop(0, self._buffer["rank"]) as axis:
            size.value *= (self._buffer["dims"] + 8 * axis).load(i64)
        return size.value


class Call:
    """A kernel's view of the call that XLA made."""

    def __init__(self, address: Value) -> None:
        self.f: Function = address.f
        self.address, self._frame = address, Struct(CallFrame, address)
        self._arguments, self._results = itertools.count(), itertools.count()

    def arguments(self, count: int) -> Sequence[Operand]:
        """The next `count` arguments."""
        return [Operand(self._frame["args"]["args"], next(self._arguments)) for _ in range(count)]

    def addresses(self, tree: PyTreeDef) -> Any:
        """The next arguments as a pytree, with the address of each one's data."""
        return tree.unflatten([operand.data for operand in self.arguments(tree.num_leaves)])

    def results(self, count: int) -> Sequence[Operand]:
        """The next `count` results."""
        return [Operand(self._frame["rets"]["rets"], next(self._results)) for _ in range(count)]

    @contextmanager
    def each_result(self) -> Iterator[Operand]:
        """A loop over all results, whichever have been taken."""
        with self.f.loop(0, self._frame["rets"]["size"]) as position:
            yield Operand(self._frame["rets"]["rets"], position)

    def return_if_asked_for_metadata(self, traits: int) -> None:
        """XLA calls each handler once with no operands, to ask which version it speaks."""
        f, start = self.f, self._frame["extension_start"]
        extension = Struct(MetadataExtension, start)
        with (
            f.when(start.differs(None)),
            f.when(extension["extension_base"]["type"].equals(METADATA_EXTENSION)),
        ):
            metadata = Struct(Metadata, extension["metadata"])
            version = metadata["api_version"]
            version["major_version"], version["minor_version"] = FFI_VERSION
            metadata["traits"] = traits
            f.finish(f.value(None, pointer))

    def thread_count(self) -> Value:
        count = self.f.allocate(i64)
        count.store(self.f.value(1))
        context = self._frame["ctx"]
        self._ask("XLA_FFI_ThreadPool_NumThreads", NumThreadsArgs, ctx=context, num_threads=count)
        return count.load(i64)

    def schedule(self, task: Value) -> Value:
        """Queues `task(NULL)` on XLA's thread pool. Returns whether XLA took it."""
        context = self._frame["ctx"]
        return self._ask(
            "XLA_FFI_ThreadPool_Schedule", ScheduleArgs, ctx=context, task=task, data=None
        )

    def stream(self) -> Value:
        """The CUDA stream that this call's work belongs on."""
        request = self._request(StreamArgs, ctx=self._frame["ctx"], stream=None)
        error = self._invoke("XLA_FFI_Stream_Get", request)
        with self.f.when(error.differs(None)):
            self.f.finish(error)
        return request["stream"]

    def fail(self, message: str) -> None:
        request = self._request(ErrorArgs, message=self.f.text(message), errc=INTERNAL_ERROR)
        self.f.finish(self._invoke("XLA_FFI_Error_Create", request))

    def _ask(self, function: str, layout: Any, **fields: Any) -> Value:
        error = self._invoke(function, self._request(layout, **fields))
        with self.f.when(error.differs(None)):
            self._invoke("XLA_FFI_Error_Destroy", self._request(DestroyArgs, error=error))
        return error.equals(None)

    def _request(self, layout: Any, **fields: Any) -> Struct:
        size = ctypes.sizeof(layout)
        request = Struct(layout, self.f.allocate(i64, size // 8))
        for name, value in {"struct_size": size, "extension_start": None, **fields}.items():
            request[name] = value
        return request

    def _invoke(self, function: str, request: Struct) -> Value:
        return self.f.call(Struct(Api, self._frame["api"])[function], pointer, request.address)
