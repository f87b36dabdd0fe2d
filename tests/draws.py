"""Random sizes, windows, tensors and options for the ops, from a seed."""

import random

import torch

from pykernels import ops
from pykernels.specs import Gate, Gradient, Operand, Window
from tests.accuracy import DTYPES, to_tf32

USUAL_WINDOWS = [
    Window((taps, taps), (stride, stride), (taps // 2, taps // 2))
    for taps, stride in [(1, 1), (1, 1), (3, 1), (3, 1), (3, 1), (3, 2), (7, 2)]
]


class Draw(random.Random):
    """Activations and tables lie on a grid, so that fp32 normalises them exactly. Then a ReLU or a
    maximum goes the same way as in float64, and zeros and ties do occur."""

    def __init__(self, backend, seed):
        super().__init__(f"{backend.name} {seed}")
        torch.manual_seed(self.getrandbits(32))
        self.backend, self.dtype = backend, self.choice([torch.float32, *DTYPES])
        self.planar = False
        self.is_sliced = self.chance(0.6)

    def chance(self, probability=0.5):
        return self.random() < probability

    def maybe(self, make, *arguments, probability=0.5):
        return make(*arguments) if self.chance(probability) else None

    def size(self, most):
        """Mostly small, and often at or next to a multiple of a vector or a tile."""
        size = round(most ** self.random())
        if size >= 8 and self.chance():
            unit = self.choice([unit for unit in (8, 16, 32, 64) if unit <= size])
            size = size // unit * unit + self.choice([0, 0, 0, 1, -1])
        return size

    def values(self, *shape, grid=2.0**-14):
        return (torch.randn(shape).clamp_(-5, 5) / grid).round_().mul_(grid)

    def margins(self):
        if not self.is_sliced or self.chance(0.3):
            return 0, 0
        return self.choice([(0, 1), (3, 2), (8, 8), (0, 32), (self.size(40), self.size(40))])

    def image(self, shape):
        """Dense or a channel slice, each tensor with a stride of its own."""
        (batch, channels, *size), (before, after) = shape, self.margins()
        if self.planar:
            whole = self.values(batch, before + channels + after, *size)
        else:
            whole = self.values(batch, *size, before + channels + after).movedim(-1, 1)
        return whole.to(self.backend.device, self.dtype)[:, before : before + channels]

    def output(self, shape):
        return self.image(shape).fill_(torch.nan)

    def table(self, channels):
        before, after = self.margins()
        whole = self.values(4, before + channels + after, grid=1 / 8).clamp_(-2, 2) / 2
        whole[[ops.SCALE, ops.GAIN]] += whole[[ops.SCALE, ops.GAIN]].sign() / 2
        return whole.to(self.backend.device)[:, before : before + channels]

    def output_table(self, channels):
        return self.table(channels).fill_(torch.nan)

    def weight(self, shape, fan):
        """In any order of dimensions, with values that every backend multiplies as they are."""
        order = self.choice([[0, 1, 2, 3], [0, 2, 3, 1], self.sample(range(4), 4)])
        values = torch.randn(shape) / fan**0.5
        values = to_tf32(values) if self.backend.has_tensor_cores else values
        dtype = self.choice([self.dtype, torch.float32])
        weight = torch.empty_permuted(shape, order, dtype=dtype, device=self.backend.device)
        if self.chance(0.15):
            weight = torch.stack([weight, weight], -1)[..., 0]
        return weight.copy_(values.to(self.dtype))

    def operand(self, shape):
        affine = self.maybe(self.table, shape[1], probability=0.6)
        return Operand(self.image(shape), affine, self.chance())

    def gradient(self, shape, needs_slopes=False):
        slopes = self.maybe(self.table, shape[1], probability=1 if needs_slopes else 0.7)
        z = None if slopes is None else self.maybe(self.image, shape, probability=0.7)
        return Gradient(self.image(shape), z, slopes)

    def gate(self, shape, operand=None):
        """Any that the ops take. Half of them look at the convolution's own operand."""
        source = self.maybe(self.operand, shape, probability=0.8) or (None, None)
        source, affine, *_ = operand if operand and self.chance() else source
        addend, output = (self.maybe(self.image, shape, probability=0.3) for _ in range(2))
        relu = (source is not None or output is not None) and self.chance(0.7)
        accumulate = affine is not None and self.chance(0.3)
        sums = self.output_table(shape[1]) if affine is not None and self.chance(0.7) else None
        return Gate(addend, source, affine, output, relu, accumulate, sums)

    def activations(self, most_elements):
        """A shape of two to five dimensions. It also settles the layout."""
        while True:
            size = [self.size(70) for _ in range(self.choice([0, 1, 2, 2, 2, 3]))]
            shape = torch.Size([self.size(70), self.size(600), *size])
            if shape.numel() <= most_elements:
                # One dense channel can be read in both layouts, and counts as planar.
                self.planar = bool(size) and (shape[1] == 1 or self.chance(0.4))
                return shape

    def window(self):
        kernel = self.choice([(1, 1), (3, 3), (5, 5), (7, 7), (self.size(9), self.size(9))])
        stride = self.choice([(1, 1), (2, 2), (2, 2), (self.size(5), self.size(5))])
        padding = [self.choice([taps // 2, self.randint(0, taps)]) for taps in kernel]
        return Window(kernel, stride, tuple(padding))

    def convolution(self, most_work, depthwise=False):
        """The shapes of the input, the weight and the output, and the window."""
        window, groups = self.choice([*USUAL_WINDOWS, *(self.window() for _ in range(4))]), 1
        if self.chance(0.04):  # strides and padding far beyond the image
            sides = [self.choice([(1, 0), (100, 100), (2**20, 0)]) for _ in range(2)]
            window = Window(window.kernel, *zip(*sides, strict=True))
        if depthwise:
            padding = tuple(min(p, k - 1) for p, k in zip(window[2], window[0], strict=True))
            window = window._replace(padding=padding)
        elif not self.backend.has_tensor_cores and self.chance(0.2):
            groups = self.choice([1, 2, self.size(40)])
            dilation = (self.size(6), self.size(6)) if groups == 1 or self.chance(0.3) else (1, 1)
            window = window._replace(dilation=dilation)
        # The fastest plans need channels, or else a stem's few.
        fewest = self.choice([0, 0, 30, 90]) // groups if most_work > 1e8 else 0
        is_stem = window.stride == (2, 2) and min(window.kernel) > 3 and self.chance(0.7)
        while True:
            batch, height, width = self.size(40), self.size(70), self.size(200)
            if window.kernel == (1, 1) and self.chance(0.2):  # a linear layer
                height = width = 1
            sizes = [max(self.size(1200), fewest + self.size(40)) for _ in range(2)]
            channels = groups * (self.size(12) if is_stem else sizes[0])
            columns = groups * sizes[1]
            size, taps = window.output_size(height, width), window.kernel[0] * window.kernel[1]
            work = (batch * height * width + 8) * (taps + 1) * (channels + 16)
            work *= 200 if depthwise else columns + 16
            is_stray_depthwise = 1 < groups == channels == columns
            if min(size) > 0 and work <= most_work and not is_stray_depthwise:
                break
        if depthwise:
            columns = groups = channels
        shapes = (batch, channels, height, width), (columns, channels // groups, *window.kernel)
        return *shapes, (batch, columns, *size), window._replace(groups=groups)

    def pool(self, most_elements, average):
        kernel = self.choice([(2, 2), (3, 3), (self.size(16), self.size(16))])
        stride = self.choice([(2, 2), (1, 1), kernel, (self.size(5), self.size(5))])
        padding = tuple(0 if average else self.randint(0, taps // 2) for taps in kernel)
        window = Window(kernel, stride, padding)
        while True:
            shape = torch.Size([self.size(20), self.size(300), self.size(60), self.size(120)])
            if min(window.output_size(*shape[2:])) > 0 and shape.numel() <= most_elements:
                return shape, window
