"""A random gemm call: its shape, scale forms, epilogue, and how each tensor lies in memory."""

import dataclasses
import math
from dataclasses import dataclass

import torch

import bimetal
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.tiles.config import TileConfig, Variant
from tests.support import FP8, GUARD, POISON, assert_gemm, random_operand, random_scale, run_gemm, shuffled

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ACTIVATIONS = ("relu", "gelu", "silu")
PLACEMENTS = ("dense", "dense", "aligned", "aligned", "padded", "offset", "transposed", "every other")


@dataclass
class Placed:
    """A view into a buffer of poison, which can be made on any device with one copy and no kernel."""

    buffer: torch.Tensor
    dtype: torch.dtype
    layout: tuple  # shape, strides and offset

    @classmethod
    def at_random(cls, values, rng, kinds=PLACEMENTS):
        kind = rng.choice(kinds)
        order = list(range(values.dim()))
        if kind == "transposed":
            rng.shuffle(order)
        strides, step = [0] * values.dim(), 2 if kind == "every other" else 1
        for dimension in reversed(order):
            strides[dimension] = step
            step *= values.shape[dimension]
            step += {"aligned": -step % 16 + rng.choice([0, 16, 256]), "padded": rng.randint(0, 9)}.get(kind, 0)
        offset = {"aligned": 16 * rng.randint(0, 7), "offset": rng.randint(1, 15)}.get(kind, 0)
        buffer = torch.full(((offset + step) * values.itemsize + 2 * GUARD,), POISON, dtype=torch.uint8)
        placed = cls(buffer, values.dtype, (tuple(values.shape), strides, offset + GUARD // values.itemsize))
        placed.view(buffer).copy_(values)
        return placed

    def view(self, buffer):
        return buffer.view(self.dtype).as_strided(*self.layout)

    def __repr__(self):
        return f"{self.dtype} with (shape, strides, offset) {self.layout}"


def _extent(rng, unit, most):
    """Often small, and often at or beside a multiple of `unit`."""
    edge = unit * rng.randint(1, max(1, most // unit)) + rng.choice([-16, -8, -1, 0, 0, 1, 8, 16])
    return max(1, rng.choice([rng.randint(1, 18), edge, edge, rng.randint(1, most)]))


def _shape(rng, tile, most_work):
    while True:
        m, n = _extent(rng, tile.m, 5 * tile.m), _extent(rng, tile.n, 5 * tile.n)
        k, batch = _extent(rng, tile.k, (tile.stages + 6) * tile.k), rng.choice([1, 1, 1, 1, 2, 3])
        if batch * max(m, 32) * max(n, 32) * max(k, 128) <= most_work:
            return m, n, k, batch


def _scale(rng, shapes):
    shape = rng.choice(shapes)
    return rng.uniform(0.5, 1.5) / 256 if shape is None else random_scale(shape, dtype=rng.choice(FLOATS))


@dataclass
class RandomGemm:
    variant: Variant
    config: TileConfig | None
    activation: str | None
    values: dict  # of each operand, on the CPU; `out` holds what the output starts as
    placed: dict  # the operands that are tensors, as the call gets them
    passes_out: bool

    @classmethod
    def draw(cls, rng, build, forces_tile, most_work):
        """On Hopper, where the epilogue is part of the kernel, the call is one that needs the build's own."""
        variant, tile = build.variant, build.tile
        epilogue = build.epilogue if tile.loop == "wgmma" else rng.choice(["plain", "activated", "general", "general"])
        m, n, k, batch = _shape(rng, tile, most_work)
        if is_straight := epilogue != "general":
            n += -n % 8
        if variant.shuffle_rows:
            n, k, batch = n + -n % 32, k + -k % 32, 1
        b_batch = (batch,) if batch > 1 and rng.random() < 0.7 else ()
        tokens = (m,) if batch == 1 or (b_batch and rng.random() < 0.3) else (batch, m)
        values = dict.fromkeys(Operands._fields[: Operands._fields.index("alpha")]) | {"alpha": 1.0, "beta": 0.0}
        if variant.summation == "block":
            k += 128 * (k <= 128 and n <= 128)  # one block has the shapes of per-token scales, which is another kernel
            groups = math.ceil(k / 128)
            values["a_scale"] = _scale(rng, [(*tokens, groups)])
            values["b_scale"] = _scale(rng, [(*rng.choice([(), b_batch]), math.ceil(n / 128), groups)])
        else:
            values["a_scale"] = _scale(rng, [None, (), (1,), tokens, tokens, (*tokens, 1), (*tokens, 1)])
            values["b_scale"] = _scale(rng, [None, (), (n,), (n, 1), (1, n), (*b_batch, n), (*b_batch, 1, n)])
        values["a"], values["b"] = (random_operand((*rows, k), variant.dtype) for rows in (tokens, (*b_batch, n)))
        if variant.summation == "zero_point":
            per_token = torch.randint(-128, 128, rng.choice([tokens, (*tokens, 1), (1,)]), dtype=torch.int32)
            values["a_zero_point"] = rng.choice([per_token, per_token, rng.randint(-128, 127)])
        if rng.random() < 0.5:
            values["bias"] = torch.randn(rng.choice([(n,), (1, n), (*b_batch, n)])).to(rng.choice(FLOATS))

        passes_out = rng.random() < 0.8
        out_dtype = rng.choice([torch.bfloat16, torch.float16] if is_straight else [*FLOATS, torch.int8, FP8])
        out_shape = (*(b_batch or tokens[:-1]), m, n)
        poison = torch.full((*out_shape, out_dtype.itemsize), POISON, dtype=torch.uint8)
        values["out"] = poison.view(out_dtype).view(out_shape)
        if not is_straight:
            could_be_straight = n % 8 == 0 and out_dtype.itemsize == 2
            values["alpha"] = rng.uniform(-2, 2) if could_be_straight or rng.random() < 0.5 else 1.0
            values["out_scale"] = rng.choice([None, rng.uniform(0.25, 20), (torch.rand(1) * 20).to(rng.choice(FLOATS))])
            if passes_out and rng.random() < 0.4:
                values["beta"], values["out"] = rng.uniform(-2, 2), (3 * torch.randn(out_shape)).to(out_dtype)

        placed = {name: Placed.at_random(value, rng) for name, value in values.items() if torch.is_tensor(value)}
        if is_straight:
            placed["out"] = Placed.at_random(values["out"], rng, ["dense", "aligned"])
        if variant.shuffle_rows:
            placed["b"] = Placed.at_random(shuffled(values["b"], variant.shuffle_rows), rng, ["dense"])
        split_k = rng.choice([1, rng.randint(1, min(8, build.max_split_k))])
        config = dataclasses.replace(tile, split_k=split_k, band=rng.choice([1, 2, 3, 8])) if forces_tile else None
        activations = {"plain": [None], "activated": ACTIVATIONS, "general": [None, None, None, *ACTIVATIONS]}
        activation = rng.choice(activations[epilogue])
        return cls(variant, config, activation, values, placed, passes_out)

    def run(self, device):
        """The result, on the CPU. No byte around it may have changed."""
        buffers = {name: placed.buffer.to(device, copy=True) for name, placed in self.placed.items()}
        operands = self.values | {name: self.placed[name].view(buffer) for name, buffer in buffers.items()}
        if not self.passes_out:
            operands["out"] = None
        options = Options(self.values["out"].dtype, self.activation, self.variant.mode == "fp8_fast", self.config)
        if rows := self.variant.shuffle_rows:
            result = run_gemm(Operands(**operands), options._replace(shuffle_rows=rows))
        else:
            result = bimetal.gemm(**operands, **dict(zip(Options._fields[:4], options, strict=False)))
        if not self.passes_out:
            return result.cpu()
        out, buffer = self.placed["out"], buffers["out"].cpu()
        result = out.view(buffer).clone()
        out.view(buffer).copy_(out.view(out.buffer))
        assert torch.equal(buffer, out.buffer), "bytes outside the output were written"
        return result

    def check(self, result):
        operands = dict(self.values)
        previous, mode = operands.pop("out"), self.variant.mode
        assert result.dtype == previous.dtype
        options = {"activation": self.activation, "blocks": mode == "fp8_block", "fast_accum": mode == "fp8_fast"}
        assert_gemm(result, **operands, previous=previous, **options)

    def __str__(self):
        operands = {name: value for name, value in (self.values | self.placed).items() if value is not None}
        settings = f"{self.variant}, {self.config}, activation {self.activation}, out given: {self.passes_out}"
        return "\n  ".join([settings, *(f"{name}: {value}" for name, value in operands.items())])
