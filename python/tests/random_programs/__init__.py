"""Seeded random PyTorch programs, each run plainly and then under several budgets.

    python python/tests/random_programs --seeds 0:100000 --jobs 16

Two rules are checked. A tensor never reads differently under a budget, and nothing crashes or hangs. And what fits
plain PyTorch in some bytes fits in as many, with nothing recomputed.
"""
