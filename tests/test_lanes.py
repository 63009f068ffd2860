"""Workgroups of several waves, as the assembly shows them."""

import pytest

from tilery import TileryError, codegen
from tilery import lang as tl
from tilery.catalog import named_target


def reverse(x, out):
    threads = 2 * tl.target().wave
    layout = tl.Layout.of((8 * threads,), lane=[(threads, 0, 8)], element=[(8, 0, 1)])

    def view(pointer):
        return tl.View(pointer, tl.f16, (8 * threads,), (2,), alignment=16)

    shared = tl.scratch(32 * threads)
    tl.store(view(shared + tl.wave_id() * 16), tl.load(view(x), layout))
    tl.barrier(memory="scratch")
    tile = tl.load(view(shared), layout)
    tl.barrier("wave")
    tl.store(view(out), tl.exchange(tile, ~tl.lane_id()))


@pytest.mark.parametrize(
    ("target", "wanted"),
    [
        ("gfx942", "global_load_dwordx4 ds_write_b128 s_barrier ds_read_b128 ds_bpermute_b32 v_readfirstlane"),
        ("gfx1100:wave64", "global_load_b128 ds_store_b128 s_barrier v_permlane64_b32"),
        ("gfx1201", "global_store_b128 s_barrier_signal s_barrier_wait ds_load_b128"),
        ("sm_80", "ld.global.v st.shared.v bar.sync bar.warp.sync shfl.sync.idx"),
    ],
)
def test_wide_accesses_barriers_and_exchanges_are_emitted(target, wanted):
    chip = named_target(target)
    function = tl.trace(reverse, chip, {"x": tl.pointer, "out": tl.pointer}, "reverse", waves=2)
    assembly = codegen.to_assembly(codegen.to_llvm(function), chip)
    assert [name for name in wanted.split() if name not in assembly] == []
    assert "gl0_inv" not in assembly  # a barrier for scratch leaves global memory's cache alone
    assert {op.line[0] for op in function.body.walk() if op.line} == {__file__}


def test_an_unknown_scope_is_refused():
    with pytest.raises(TileryError, match="'workgroup' or 'wave'"):
        tl.trace(lambda: tl.barrier("grid"), named_target("gfx942"), {}, "kernel")
