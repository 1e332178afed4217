"""The fingerprint as a Triton kernel. Importing this needs Triton."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def kernel(words, out, count, block_words: tl.constexpr):  # type: ignore[no-untyped-def]  # Triton reads annotations
    block = tl.program_id(0).to(tl.int64)
    position = tl.arange(0, block_words)
    at = block * block_words + position
    x = tl.load(words + at, at < count, 0).to(tl.uint64, bitcast=True)
    x += (position + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    total = tl.sum(tl.where(at < count, x ^ (x >> 31), 0))
    tl.store(out + block, total.to(tl.int64, bitcast=True))
