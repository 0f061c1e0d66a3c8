"""Lets an idle helper fetch the weights that the next matmuls will read.

Decoding reads the same weights in the same order for every token, and is bound by memory, which
sits idle while XLA runs the small operations in between. So kernels log what they read, and what
followed an address last time is fetched next. A prefetch cannot fault, so a stale or torn entry
costs only time.
"""

from llvmlite import ir

from jaxquant.kernels.cpu.codegen import Function, Value, Variable, i64, pointer, reserve, void

ENTRIES, ENTRY_BYTES = 4096, 16
CACHE_LINE = 64
# How far ahead to fetch, in entries and in bytes of each, and how much between looks for work.
HORIZON, MOST_BYTES, STEP_BYTES = 12, 2**20, 2**12

# The state: entries logged so far, and the entry expected next. On its own cache line, because
# only helpers use it: the entry being fetched, and how much of it has been.
LOGGED, EXPECTED, FETCHING, FETCHED = 0, 8, 128, 136


def log_read(address: Value, size: Value) -> None:
    address.f.call("jaxquant_log_read", void, address, size)


def write_log_read(module: ir.Module) -> None:
    reserve(module, "state", 256)
    reserve(module, "log", ENTRIES * ENTRY_BYTES)
    reserve(module, "last_seen", ENTRIES * 8 * 8)
    f = Function(module, "jaxquant_log_read", [pointer, i64])
    address, size = f.arguments
    state, number = f.symbol("state"), (f.symbol("state") + LOGGED).load(i64)
    hashed = (f.emit("ptrtoint", address, i64) * 0x9E3779B97F4A7C15 >> 32) % (ENTRIES * 8)
    seen = f.symbol("last_seen") + hashed * 8
    (state + EXPECTED).store(seen.load(i64) + 1)
    seen.store(number)
    _entry(f, number).store(address)
    (_entry(f, number) + 8).store(f.minimum(size, MOST_BYTES))
    (state + LOGGED).store(number + 1)
    f.finish()


def fetch_a_little(f: Function) -> Value:
    """Prefetches one step, and returns whether there was one to take."""
    state = f.symbol("state")
    expected = (state + EXPECTED).load(i64)
    number, done = (Variable((state + field).load(i64)) for field in (FETCHING, FETCHED))
    with f.when((number.value < expected) | (number.value > expected + HORIZON)):
        number.value, done.value = expected, f.value(0)
    is_due = number.value < f.minimum(expected + HORIZON, (state + LOGGED).load(i64))
    with f.when(is_due):
        entry = _entry(f, number.value)
        address, size = entry.load(pointer), (entry + 8).load(i64)
        with f.loop(done.value, f.minimum(done.value + STEP_BYTES, size), CACHE_LINE) as offset:
            (address + offset).prefetch()
        is_whole = done.value + STEP_BYTES >= size
        (state + FETCHING).store(f.select(is_whole, number.value + 1, number.value))
        (state + FETCHED).store(f.select(is_whole, 0, done.value + STEP_BYTES))
    return is_due


def _entry(f: Function, number: Value) -> Value:
    return f.symbol("log") + number % ENTRIES * ENTRY_BYTES
