"""merge_prefill_decode_output."""

import itertools
import random

import pytest
import torch

import bimetal
from tests.support import Guarded, assert_same_bits, bits, embedded

BF16 = torch.bfloat16
INT32_MAX = 2**31 - 1


def random_bits(shape, element=BF16):
    """NaNs and all, which a copy must not alter."""
    return torch.randint(0, 256, (*shape[:-1], shape[-1] * element.itemsize), dtype=torch.uint8).view(element)


def mixed_batch(this_time):
    """Sequences that decode, prefill, or do neither, one after another."""
    kinds = random.Random(0).choices([(0, 7), (0, 900), (-1, 3), (0, -2), (5, 0), (5, 9), (0, 0)], k=len(this_time) - 1)
    encoder, decoder = zip((0, 1), *kinds, strict=True)
    return [list(encoder), list(decoder), this_time, [0, *itertools.accumulate(this_time)]]


def on_device(lengths, device):
    return [torch.tensor(values, dtype=torch.int32, device=device) for values in lengths]


def merged(encoder_res, decoder_res, lengths):
    result, source = bits(encoder_res).clone(), bits(decoder_res).view(encoder_res.shape)
    for encoder, decoder, this_time, start in zip(*lengths, strict=False):
        if encoder <= 0 and decoder != 0:
            rows = slice(max(start, 0), max(start + this_time, 0))
            result[rows] = source[rows]
    return result.view(encoder_res.dtype)


def check_merge(backend, lengths, heads, head_dim, element=BF16, rows=None, max_token=1, pad=0, offset=0):
    shape = (lengths[3][-1] if rows is None else rows, heads * head_dim)
    before, source = random_bits(shape, element), random_bits(shape, element)
    out = Guarded(shape, element, backend.device, pad, offset)
    encoder_res, decoder_res = out.tensor.copy_(before), source.to(backend.device, copy=True)
    tensors = on_device(lengths, backend.device)
    result = bimetal.merge_prefill_decode_output(encoder_res, decoder_res, *tensors, heads, head_dim, max_token)
    assert result is encoder_res
    assert_same_bits(out.check(), merged(before, source, lengths))
    assert_same_bits(decoder_res, source)


@pytest.mark.parametrize("element", [BF16, torch.float16, torch.float32], ids=str)
def test_any_head_size(backend, element):
    for heads, head_dim in [(1, 1), (3, 5), (2, 3), (4, 128), (5, 72), (33, 128)]:
        check_merge(backend, mixed_batch([3, 1, 0, 17, 1, 1, 4, 2, 1, 9]), heads, head_dim, element)


@pytest.mark.parametrize(
    "this_time",
    [[1], [1] * 255, [1] * 256, [1] * 700, [3001], [1000, 1, 2000, 3], [*[0] * 300, 1500, *[2] * 300]],
    ids=["one", "255", "256", "700", "long", "uneven", "skewed"],
)
def test_many_short_and_few_long_sequences(backend, this_time):
    check_merge(backend, mixed_batch(this_time), 2, 64)


def test_a_block_with_more_rows_than_it_can_list_at_once(backend):
    """The grid expects the rows to be spread over all the sequences, and here the first has them all."""
    this_time = [3000, *[0] * 5000]
    for head_dim in (1, 8, 128):
        check_merge(backend, mixed_batch(this_time), 1, head_dim)


def test_max_token_is_only_a_hint(backend):
    for max_token in (0, 1, 40, 10**9):
        check_merge(backend, mixed_batch([40, 2, 7]), 2, 64, max_token=max_token)


def test_lengths_that_leave_the_tensor_or_do_not_ascend(backend):
    sequences = [(35, 100), (-3, 5), (20, -4), (10, 3), (11, 4), (-(2**31), INT32_MAX), (INT32_MAX, INT32_MAX), (40, 1)]
    starts, this_time = map(list, zip(*sequences, strict=True))
    check_merge(backend, [[0] * 8, [1] * 8, this_time, starts], 2, 8, rows=40)
    check_merge(backend, [[0, 0], [1, 1], [INT32_MAX, INT32_MAX], [30, -5]], 2, 8, rows=40)


def test_padded_and_unaligned_rows(backend):
    for pad, offset in [(8, 0), (0, 1), (2, 0), (3, 0), (0, 2), (0, 0)]:
        check_merge(backend, mixed_batch([3, 1, 17, 2]), 3, 16, pad=pad, offset=offset)


VIEWS = {
    "three dimensions": lambda x: x,
    "two dimensions": lambda x: x.flatten(1),
    "padded heads": lambda x: embedded(x, pad=8),
    "heads outermost": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "transposed": lambda x: x.flatten(1).T.contiguous().T,
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("encoder_view", VIEWS)
def test_views(backend, encoder_view):
    lengths = mixed_batch([3, 1, 17, 2])
    columns = [torch.stack([values, values + 1], 1)[:, :1] for values in on_device(lengths, backend.device)]
    for decoder_view in (*VIEWS.values(), lambda x: x[:1].expand(x.shape)):
        encoder_res = VIEWS[encoder_view](random_bits((23, 3, 16)).to(backend.device))
        decoder_res = decoder_view(random_bits((23, 3, 16)).to(backend.device))
        expected = merged(encoder_res, decoder_res, lengths)
        assert_same_bits(bimetal.merge_prefill_decode_output(encoder_res, decoder_res, *columns, 3, 16, 17), expected)


def test_nothing_to_copy(backend):
    check_merge(backend, [[], [], [], [0]], 2, 8, rows=4)
    check_merge(backend, [[0], [1], [3], [0]], 2, 8, rows=0)
    check_merge(backend, [[4], [0], [4], [0, 4]], 2, 8)


def test_bad_arguments_are_named_and_nothing_is_written(backend):
    out = Guarded((6, 16), BF16, backend.device)
    source = random_bits((6, 16)).to(backend.device)
    names = ("seq_lens_encoder", "seq_lens_decoder", "seq_lens_this_time", "cu_seq_q")
    good = dict(zip(names, on_device(mixed_batch([2, 4]), backend.device), strict=True))
    good |= {"encoder_res": out.tensor, "decoder_res": source, "head_num": 2, "head_dim": 8, "max_token": 4}
    for change, error, message in [
        ({"encoder_res": out.tensor.view(torch.int16)}, TypeError, "encoder_res's dtype is int16"),
        ({"decoder_res": source.half()}, TypeError, "decoder_res's dtype is float16; it must be bfloat16"),
        ({"decoder_res": source[:5]}, ValueError, r"decoder_res has shape \[5, 16\]"),
        ({"decoder_res": source.to("meta")}, ValueError, "decoder_res is on meta"),
        ({"decoder_res": out.tensor}, ValueError, "encoder_res shares memory with decoder_res"),
        ({"encoder_res": out.tensor[:1].expand(6, 16)}, ValueError, "its elements share memory"),
        ({"head_dim": 4}, ValueError, r"encoder_res has shape \[6, 16\]; it must be \[tokens, 8\]"),
        ({"head_num": 0}, ValueError, "head_num is 0"),
        ({"max_token": 1.5}, TypeError, "max_token is float"),
        ({"seq_lens_decoder": [1, 1]}, TypeError, "seq_lens_decoder is list"),
        ({"seq_lens_decoder": good["cu_seq_q"]}, ValueError, r"seq_lens_decoder has shape \[3\]"),
        ({"cu_seq_q": good["cu_seq_q"][:1]}, ValueError, "cu_seq_q .* at least 2 long"),
        ({"cu_seq_q": good["cu_seq_q"].long()}, TypeError, "cu_seq_q's dtype is int64"),
        ({"cu_seq_q": good["cu_seq_q"][None]}, ValueError, r"cu_seq_q has shape \[1, 3\]"),
    ]:
        with pytest.raises(error, match=message):
            bimetal.merge_prefill_decode_output(**good | change)
    assert out.is_untouched()


@pytest.mark.needs("native")
def test_as_a_torch_op(backend):
    lengths = mixed_batch([3, 1, 5])
    encoder_res, decoder_res = (torch.randn(9, 32, device=backend.device) for _ in range(2))
    arguments = (encoder_res, decoder_res, *on_device(lengths, backend.device), 2, 16, 5)
    expected = merged(encoder_res, decoder_res, lengths)
    torch.library.opcheck(torch.ops.bimetal.merge_prefill_decode_output, arguments)
    torch.compile(bimetal.merge_prefill_decode_output, backend="aot_eager", fullgraph=True)(*arguments)
    assert_same_bits(encoder_res, expected)


@pytest.mark.needs("hardware")
def test_a_graph_reads_the_lengths_at_each_replay(backend):
    encoder_res, decoder_res = (random_bits((30, 256)).to(backend.device) for _ in range(2))
    tensors = on_device(mixed_batch([1, 1, 1]), backend.device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        bimetal.merge_prefill_decode_output(encoder_res, decoder_res, *tensors, 2, 128, 1)
    for lengths in (mixed_batch([2, 1, 1]), mixed_batch([20, 4, 6])):
        for tensor, values in zip(tensors, on_device(lengths, backend.device), strict=True):
            tensor.copy_(values)
        expected = merged(encoder_res, decoder_res, lengths)
        graph.replay()
        assert_same_bits(encoder_res, expected)


@pytest.mark.needs("hardware")
@pytest.mark.parametrize("this_time", [[1] * 8192, [4000, 192, 4000]], ids=["short", "long"])
def test_more_rows_than_the_blocks_take_at_once(backend, this_time):
    check_merge(backend, [[0] * len(this_time), [1] * len(this_time), *mixed_batch(this_time)[2:]], 40, 128)


@pytest.mark.needs("gpu")
def test_offsets_past_32_bits(backend):
    """Only two rows of the 4 GiB are touched, so on the emulator the rest is never backed by memory."""
    stride = 2**31 + 8
    buffer = torch.empty(stride + 64, dtype=BF16, device=backend.device)
    lengths = [[0], [1], [1], [1]]
    for width in (16, 15):
        encoder_res, decoder_res = (buffer.as_strided((2, width), (stride, 1), start) for start in (0, 32))
        for result in (encoder_res, decoder_res):
            result.copy_(random_bits((2, width)))
        expected = merged(encoder_res, decoder_res, lengths)
        bimetal.merge_prefill_decode_output(encoder_res, decoder_res, *on_device(lengths, backend.device), 1, width, 2)
        assert_same_bits(encoder_res, expected)
