"""The Triton kernel, without a GPU."""

from pathlib import Path

from tests.support import run_code

TRITON = Path(__file__).parents[2] / ".tools" / "triton"

INTERPRETED = """
import sys; sys.path.append(sys.argv[1])
import torch
from savegame.arrays import fingerprint

def by_definition(block):
    total, mask = 0, 2**64 - 1
    for position, word in enumerate(block, 1):
        x = (word + position * 0x9E3779B97F4A7C15) & mask
        x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & mask
        x = ((x ^ x >> 27) * 0x94D049BB133111EB) & mask
        total += x ^ x >> 31
    return total & mask

torch.manual_seed(0)
for count in (1, 511, 512, 513, 2000):
    words = torch.randint(0, 256, (count * 8,), dtype=torch.uint8).view(torch.int64)
    expected = [by_definition(block.tolist()) for block in words.split(512)]
    for fill in (fingerprint.with_triton, fingerprint.with_torch):
        out = torch.empty(len(expected), dtype=torch.int64)
        fill(words, out)
        assert [one % 2**64 for one in out.tolist()] == expected, (count, fill)
"""

COMPILED = """
import sys; sys.path.append(sys.argv[1])
import triton
from triton.backends.compiler import GPUTarget
from savegame.arrays.fingerprint_kernel import kernel

for count in ("i32", "i64"):
    signature = {"words": "*i64", "out": "*i64", "count": count, "block_words": "constexpr"}
    source = triton.compiler.ASTSource(kernel, signature, {"block_words": 512})
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert built.asm["cubin"] and "sm_90" in built.asm["ptx"]
"""


def test_the_kernel_and_plain_torch_give_the_defined_values():
    run_code(INTERPRETED, TRITON, TRITON_INTERPRET="1")


def test_the_kernel_compiles_for_hopper(tmp_path):
    run_code(COMPILED, TRITON, TRITON_CACHE_DIR=str(tmp_path))
