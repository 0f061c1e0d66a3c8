"""A parallel loop on XLA's own threads.

Waking a thread takes longer than a small matmul, so a helper that has finished one job watches
a shared board for the next for a moment before it goes back to XLA. A caller works on its own job
and waits only for tasks that a running helper has claimed, so it cannot deadlock, however busy
the pool is.
"""

import ctypes
import functools
import time
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from typing import Any

import jax
from llvmlite import ir

from jaxquant.native import compiler
from jaxquant.native.codegen import Function, Value, Variable, i32, i64, pointer, reserve, void
from jaxquant.native.ffi import Call, Struct

# How many calls can have helpers at once. Any more run alone.
SLOTS = 4
SLOT_BYTES = 128
LINGER_NANOSECONDS = 200_000
# Yielding takes about a microsecond, in which a helper would miss the start of a job.
LOOKS_PER_YIELD = 512
# In integer products.
SMALLEST_TASK, USUAL_TASK = 2**15, 2**20
MOST_TASKS_PER_THREAD = 8


class _Slot(ctypes.Structure):
    _fields_ = (
        ("unclaimed", c_int64),  # Whoever lowers this from above zero owns a task.
        ("unfinished", c_int64),
        ("count", c_int64),
        ("task", c_void_p),
        ("argument", c_void_p),
        ("taken", c_int64),
    )


def task_count(call: Call, products: Value) -> Value:
    """How many tasks to cut work into. Few long ones stream memory best; more balance better."""
    f = call.f
    threads = f.minimum(call.thread_count(), products // SMALLEST_TASK)
    each = f.minimum(products // (f.maximum(threads, 1) * USUAL_TASK), MOST_TASKS_PER_THREAD)
    return f.maximum(threads * f.maximum(each, 1), 1)


def parallel_for[Job](
    call: Call, task: Callable[[Job, Value], None], job: Job, count: Value, share: Value
) -> None:
    """Runs `task(job, i)` for each `i` below `count`; on this thread alone unless `share`.

    The task is written as a function of its own, which is `i.f`. The `job` is a pytree of scalars
    and addresses, which are passed in one block, for few cache misses.
    """
    f, name, (values, tree) = call.f, task.__name__, jax.tree.flatten(job)
    block, inner = f.allocate(i64, len(values)), Function(f.module, name, [pointer, i64])
    for i, value in enumerate(values):
        (block + 8 * i).store(value)
    copies = [(inner.arguments[0] + 8 * i).load(value.type) for i, value in enumerate(values)]
    task(jax.tree.unflatten(tree, copies), inner.arguments[1])
    inner.finish()

    def alone() -> None:
        with f.loop(0, count) as i:
            f.call(name, void, block, i)

    def together() -> None:
        f.call("jaxquant_parallel_for", void, call.address, f.symbol(name), block, count)

    f.either(share & (count > 1), together, alone)


@functools.cache
def link() -> None:
    """Loads the one copy of the board and its code, which all kernels call."""
    compiler.load("jaxquant_parallel_for", _write)


def _write(module: ir.Module) -> None:
    reserve(module, "board", SLOTS * SLOT_BYTES)
    reserve(module, "helpers", SLOT_BYTES)
    _write_work(Function(module, "work", [pointer], i64))
    _write_helper(Function(module, "helper", [pointer]))
    _write_parallel_for(Function(module, "jaxquant_parallel_for", [pointer] * 3 + [i64]))


def _write_work(f: Function) -> None:
    """Runs a job's tasks until none is left to claim, and returns how many that was."""
    job = Struct(_Slot, f.arguments[0])
    unclaimed, done = job.field("unclaimed"), Variable(f.value(0))
    with f.loop_while(lambda: _read(unclaimed) > 0):
        left = _update("sub", unclaimed, 1)
        with f.when(left > 0):
            f.call(job["task"], void, job["argument"], job["count"] - left)
            _update("sub", job.field("unfinished"), 1)
            done.value += 1
    f.finish(done.value)


def _write_helper(f: Function) -> None:
    deadline = Variable(_now(f) + LINGER_NANOSECONDS)

    def look_for_work() -> None:
        with (
            f.loop(0, SLOTS * SLOT_BYTES, SLOT_BYTES) as slot,
            f.when(f.call("work", i64, f.symbol("board") + slot) > 0),
        ):
            deadline.value = _now(f) + LINGER_NANOSECONDS

    with f.loop_while(lambda: _now(f) < deadline.value):
        with f.loop(0, LOOKS_PER_YIELD):
            look_for_work()
        f.call("sched_yield", i32)
    _update("sub", f.symbol("helpers"), 1)
    # A caller may have counted on this helper while it was off its core, and asked for no other.
    look_for_work()
    f.finish()


def _write_parallel_for(f: Function) -> None:
    frame, task, argument, count = f.arguments
    call, helpers = Call(frame), f.symbol("helpers")
    with f.loop(0, SLOTS * SLOT_BYTES, SLOT_BYTES) as slot:
        job = Struct(_Slot, f.symbol("board") + slot)
        with f.when(_update("xchg", job.field("taken"), 1).equals(0)):
            job["task"], job["argument"] = task, argument
            job["count"] = job["unfinished"] = count
            _update("xchg", job.field("unclaimed"), count)
            with f.loop(_read(helpers), f.minimum(call.thread_count(), count) - 1):
                _update("add", helpers, 1)
                with f.when(call.schedule(f.symbol("helper")) ^ 1):
                    _update("sub", helpers, 1)
            f.call("work", i64, job.address)
            patience = _now(f) + LINGER_NANOSECONDS // 10
            with (
                f.loop_while(lambda: _read(job.field("unfinished")) > 0),
                f.when(_now(f) > patience),
            ):
                f.call("sched_yield", i32)
            _update("xchg", job.field("taken"), 0)
            f.finish()
    with f.loop(0, count) as i:
        f.call(task, void, argument, i)
    f.finish()


def _read(address: Value) -> Value:
    return address.f.emit("load_atomic", address, "acquire", 8, typ=i64)


def _update(operation: str, address: Value, operand: Any) -> Value:
    """Changes a number atomically, and returns its old value."""
    return address.f.emit("atomic_rmw", operation, address, address.f.value(operand), "acq_rel")


def _now(f: Function) -> Value:
    clock = f.allocate(i64, 2)
    f.call("clock_gettime", i32, f.value(time.CLOCK_MONOTONIC, i32), clock)
    return clock.load(i64) * 10**9 + (clock + 8).load(i64)
