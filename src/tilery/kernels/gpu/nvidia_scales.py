"""Block scales as sm_120's mma.sync takes them: a row's scales for one instruction, side by side in a register."""

from tilery import lang as tl
from tilery.kernels.gpu import words
from tilery.kernels.gpu.memory import Planes
from tilery.kernels.gpu.scales import Scales
from tilery.kernels.gpu.staging import as_operand


class WarpScales(Scales):
    def _words(self, planes: Planes, reader: words.Reader, index: tl.Index, k: int, is_last: bool) -> list[tl.Tile]:
        """For each block of a step, a lane's scales for up to four tiles in each register."""
        level, woven = self.side.stored.levels[0], self.tiling.woven[self.axis]
        layout = self.tiling.engine.instruction.inputs[self._name].layout
        row, _ = self.side._replace(layout=layout.transposed() if self.axis else layout).place(tl.lane_id().to(tl.u32))
        own, loaded = reader.offset(self.first + row * woven, 1), []
        for within in range(0, self.tiling.step, level.span):
            block = (self.first_k + (index * self.tiling.depth + k + within)) // level.span
            shared = reader.offset(tl.minimum(block, planes.blocks(level) - 1) if is_last else block, planes.width)
            offsets = range(0, self.tiling.wave_shape[self.axis], woven * self.side.rows)
            loaded += [reader.load(shared, own + at, woven).to(tl.u32) for at in offsets]
        return loaded

    @property
    def _name(self) -> str:
        return f"scale_{'ab'[self.axis]}"

    def operand(self, fetched: list[tl.Tile], step: int, tile: int, number: int) -> tl.Tile:
        tiling, woven = self.tiling, self.tiling.woven[self.axis]
        fragment, registers = tiling.engine.instruction.inputs[self._name], tiling.tiles[self.axis] // woven
        if not fetched:  # a scale of one has the exponent's bias for its exponent
            one = (fragment.format.bias << fragment.format.mantissa) * 0x01010101
            return as_operand(tl.full(words.vector(1), one, tl.u32), tiling, self._name)
        first = step * tiling.step // fragment.span + number * fragment.width
        blocks = [fetched[block * registers + tile // woven] for block in range(first, first + fragment.width)]
        places = [at % len(blocks) * 4 + tile % woven for at in range(4)]
        word = words.pick([words.recast(each, tl.u8) for each in blocks], places)
        return as_operand(word, tiling, self._name)
