"""What users stored with a release must open in every later one."""

import base64
import pickle
import zlib

import numpy as np

# Version 0.1's pickle of a packed bf16, an nvfp4 and a packed e4m3 operand.
OPERANDS = (
    "c-n=K!Arw17{$|WT_^6KGCX;8>{OTz5fm)UgRann_c5|IBgL(&St?XTda+u_t)F-QOOKkgf)ghO5=ip$-tQ%?zrJgz93$w8Z63@BODr4(R)oE4"
    ";)7_88CmiLBT#_Y4dZ!~SYuD_t$94-0cH#*AX-x8Ey5*dvB#CtD3u`0(61x~IOqum+612A3c8Nw)EqqnY6`>WNmSbF@d4y7)qPE9r{KEo@I#Jr"
    "aS(?|K4>A7o*~<|Q~S*Zc_iwSY3~R!`AoD|8r;M<<iVXRLG?nmGs4?x)Q2iJ9|3L94aGz^e-dp;j@~NA!&;68(v5~`Dgya;zs<DLtdkG)`$r}E"
    "OCjT?{qH#1UKiHfzuY-dQ#p|gFqdk&*A;crpCA6;siSz0?emLa#rx$ztWR?!!*>"
)


def test_pickled_operands_still_open():
    dense, quantized, narrow = pickle.loads(zlib.decompress(base64.b85decode(OPERANDS)))
    values = np.arange(6).reshape(3, 2)
    assert (dense.dtype.name, quantized.format, narrow.dtype.name) == ("bfloat16", "nvfp4", "float8_e4m3fn")
    np.testing.assert_array_equal(dense.dequantize(), values)
    np.testing.assert_array_equal(narrow.dequantize(), values)
    np.testing.assert_allclose(quantized.dequantize(), [[0, 1], [2.357143, 4], [4.714286, 6]], rtol=1e-6)
