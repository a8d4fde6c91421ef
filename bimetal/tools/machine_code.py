"""What an AMD GEMM's instructions say of its speed, where there is no GPU to time it."""

import collections
import itertools
import re
from collections.abc import Iterator

from bimetal.backends.amd.disassembly import Listing
from bimetal.tiles.loops.loop import Loop


def is_matrix(instruction: str) -> bool:
    return instruction.startswith(("v_mfma", "v_wmma"))


def _registers(text: str) -> Iterator[int]:
    for one, first, last in re.findall(r"\bv(?:(\d+)|\[(\d+):(\d+))", text):
        yield from range(int(one or first), int(one or last) + 1)


def _k_loop(listing: Listing) -> list[str]:
    """The shortest way through all the matrix instructions and back, which passes over the rare branches."""
    following = dict(itertools.pairwise(listing))
    stops, loop = [address for address, text in listing.items() if is_matrix(text)], []
    for start, end in itertools.pairwise([*stops, stops[0]]):
        ways, frontier = {}, collections.deque([[start]])
        while end not in ways:
            opcode, *operands = listing[address := (way := frontier.popleft())[-1]].split()
            successors = [] if opcode in ("s_branch", "s_endpgm") else [following[address]]
            if "branch" in opcode:
                successors.append(address + 4 + 4 * ((int(operands[0]) ^ 0x8000) - 0x8000))
            for successor in successors:
                if successor not in ways:
                    ways[successor] = way
                    frontier.append([*way, successor])
        loop += [listing[address] for address in ways[end]]
    return loop


class MachineCode:
    def __init__(self, build: Loop, listing: Listing) -> None:
        self._build, self.instructions, self.loop = build, list(listing.values()), _k_loop(listing)
        self.loads = [text for text in self.loop if text.startswith("buffer_load")]

    @property
    def other_instructions(self) -> float:
        """Than matrix instructions, for 2^20 multiply-adds."""
        tile, others = self._build.tile, sum(not is_matrix(text) for text in self.loop)
        return others * self._build.consumer_warps * 2**20 / (tile.m * tile.n * tile.k * tile.in_flight)

    @property
    def weights_in_flight(self) -> float:
        """The bytes that a block's strictest wait leaves on their way."""
        text, tile = "\n".join(self.loop), self._build.tile
        counts = [int(count, 0) for count in re.findall(r"(?:vmcnt\(|loadcnt )(\w+)", text)]
        counts += [int(both, 0) >> 8 for both in re.findall(r"loadcnt_dscnt (\w+)", text)]
        return min(counts) / len(self.loads) * tile.n * tile.k * tile.in_flight

    @property
    def loads_to_lds(self) -> bool:
        return all(text.endswith(" lds") for text in self.loads)

    @property
    def promotion_lag(self) -> int | None:
        """The fewest matrix instructions between one and the arithmetic that reads its sums, if any does."""
        lags, issued, written_at = [], 0, dict[int, int]()
        for text in self.loop * 2:
            result, _, sources = text.partition(",")
            if is_matrix(text):
                written_at |= dict.fromkeys(_registers(result), issued := issued + 1)
            elif text.startswith(("v_", "ds_read", "ds_load", "buffer_load")):
                lags += [issued - written_at[register] for register in _registers(sources) if register in written_at]
                for register in _registers(result):
                    written_at.pop(register, None)
        return min(lags, default=None)

    @property
    def float16_store_bytes(self) -> int | None:
        """The widest store that follows a conversion to fp16."""
        if self._build.variant.gating == "quantized":
            return None
        events = re.findall(r"v_cvt_(?:pk_)?f16_f32|global_store_(\w+)", "\n".join(self.instructions))
        widths = {"dwordx4": 16, "b128": 16, "dwordx2": 8, "b64": 8, "dword": 4, "b32": 4}
        return max(widths.get(store, 2) for earlier, store in itertools.pairwise(events) if store and not earlier)

    @property
    def write_backs(self) -> int:
        """Of L2, which only split-K reaches."""
        return sum(text.startswith("buffer_wbl2") for text in self.instructions)
