"""Copies a convolution's windows out of its images, and rounds them into a panel of rows."""

from dataclasses import dataclass
from functools import partial

from jaxquant.kernels.cpu.images import Images
from jaxquant.kernels.cpu.panel import IntegerProduct
from jaxquant.native.codegen import Value, Variable, ceil_div, i8, i32, vector

# The room for windows' elements before they are rounded, and how much of it they usually take.
WINDOW_BYTES, STAGED_BYTES = 64 * 1024, 4 * 1024
# Copies and reads move whole vectors, and so may run this far past a window's end.
COPY_BYTES = 64
# Byte codes are centred on this rather than on their zero point, so that they fit.
BYTE_CENTRE = 128


@dataclass(frozen=True)
class Unfolding:
    product: IntegerProduct
    is_coded: bool

    @property
    def item_bytes(self) -> int:
        return 1 if self.is_coded else 4

    @property
    def is_offset(self) -> bool:
        """If so, a row of ones gives the columns' sums, which make up for the zero point."""
        return self.is_coded and self.product.records.dot.code_bytes == 1

    def fits(self, depth: int) -> bool:
        return depth * self.item_bytes + 2 * COPY_BYTES <= WINDOW_BYTES

    def write(
        self, images: Images, depth: Value, part: Value, first: Value, count: Value, panel: Value
    ) -> None:
        """The rows of `count` output pixels, then any row of ones."""
        f, product, window, size = first.f, self.product, images.window, depth * self.item_bytes
        staged, pixels = f.allocate(i8, WINDOW_BYTES), images.out_height * images.out_width

        def write_row(row: Value, source: Value) -> None:
            record = product.record(panel, depth, row)
            if self.is_coded:
                zero = images.zero((first + row) // pixels)
                centre = f.value(BYTE_CENTRE, i32) if self.is_offset else zero
                product.records.write_codes(source, centre, depth, record, product.span_bytes)
            else:
                product.records.write_row(source, depth, record, product.span_bytes)

        # Where each window is just its pixel, it is read in place, unless the images end too soon.
        keeps_size = images.out_height.equals(images.height) & images.out_width.equals(images.width)
        spread = window.taps_y * window.taps_x * window.stride_y * window.stride_x * window.parts
        is_pointwise = keeps_size & spread.equals(1) & (window.top | window.left).equals(0)
        room = images.examples * pixels - first - ceil_div(COPY_BYTES, size)
        in_place = f.select(is_pointwise, f.maximum(f.minimum(count, room), 0), 0)
        with f.loop(0, in_place) as row:
            write_row(row, images.x + (first + row) * size)

        # Several are copied before any is read, or each read would wait for its copies to land.
        stride, pixel = ceil_div(size, COPY_BYTES) * COPY_BYTES, Pixel(images, first + in_place)
        with f.loop(in_place, count, ceil_div(STAGED_BYTES, stride)) as top:
            rows = top, f.minimum(top + ceil_div(STAGED_BYTES, stride), count)
            with f.loop(*rows) as row:
                self._copy_window(images, pixel, part, staged + (row - top) * stride)
                pixel.advance()
            with f.loop(*rows) as row:
                write_row(row, staged + (row - top) * stride)
        if self.is_offset:
            f.fill(staged, f.value(BYTE_CENTRE + 1, i32), depth)
            write_row(count, staged)

    def _copy_window(self, images: Images, pixel: "Pixel", part: Value, out: Value) -> None:
        f, window, pixel_bytes = out.f, images.window, images.channels * self.item_bytes
        tap_bytes = images.channels // window.parts * self.item_bytes
        all_bytes = images.examples * images.height * images.width * pixel_bytes
        left = pixel.x.value * window.stride_x - window.left
        top = pixel.y.value * window.stride_y - window.top
        line_bytes = images.width * pixel_bytes
        corner = (pixel.example.value * images.height + top) * images.width + left
        start = corner * pixel_bytes + part * tap_bytes

        def copy(target: Value, at: Value, size: Value) -> None:
            with f.loop(0, size, COPY_BYTES) as offset:
                (target + offset).store((images.x + (at + offset)).load(vector(i8, COPY_BYTES)))

        def by_lines() -> None:
            size = window.taps_x * tap_bytes
            with f.loop(0, window.taps_y) as tap_y:
                copy(out + tap_y * size, start + tap_y * window.step_y * line_bytes, size)

        def copy_tap(target: Value, at: Value) -> None:
            exactly = partial(f.copy, target, images.x + at, tap_bytes)
            has_room = at + tap_bytes + COPY_BYTES <= all_bytes
            f.either(has_room, partial(copy, target, at, tap_bytes), exactly)

        def pad_tap(target: Value) -> None:
            zeros = images.zero(pixel.example.value).to(i8).splat(COPY_BYTES)
            with f.loop(0, tap_bytes, COPY_BYTES) as offset:
                (target + offset).store(zeros)

        def by_taps() -> None:
            with f.loop(0, window.taps_y) as tap_y, f.loop(0, window.taps_x) as tap_x:
                down, across = tap_y * window.step_y, tap_x * window.step_x
                y, x = top + down, left + across
                at = start + down * line_bytes + across * pixel_bytes
                target = out + (tap_y * window.taps_x + tap_x) * tap_bytes
                is_inside = (y >= 0) & (y < images.height) & (x >= 0) & (x < images.width)
                f.either(is_inside, partial(copy_tap, target, at), partial(pad_tap, target))

        # Where the window lies whole in the image, each of its lines is one copy.
        reach = (window.taps_y - 1) * window.step_y
        is_dense = window.parts.equals(1) & window.step_x.equals(1)
        is_inside = (
            (left >= 0)
            & (left + window.taps_x <= images.width)
            & (top >= 0)
            & (top + reach < images.height)
        )
        has_room = start + reach * line_bytes + window.taps_x * tap_bytes + COPY_BYTES <= all_bytes
        f.either(is_dense & is_inside & has_room, by_lines, by_taps)


class Pixel:
    """An output pixel's position, which moves on with no division."""

    def __init__(self, images: Images, number: Value) -> None:
        self._images, line = images, number // images.out_width
        self.x, self.y = Variable(number % images.out_width), Variable(line % images.out_height)
        self.example = Variable(line // images.out_height)

    def advance(self) -> None:
        f = self._images.x.f
        self.x.value += 1
        with f.when(self.x.value.equals(self._images.out_width)):
            self.x.value, self.y.value = f.value(0), self.y.value + 1
            with f.when(self.y.value.equals(self._images.out_height)):
                self.y.value, self.example.value = f.value(0), self.example.value + 1
