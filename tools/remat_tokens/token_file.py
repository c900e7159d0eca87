"""Writes a token file. docs/loaders.md describes the format."""

import struct
from collections.abc import Iterator
from itertools import accumulate
from typing import BinaryIO

HEADER = struct.Struct("<8sIIQ")
MARK = b"\x89REMATOK"
VERSION = 1
BEGINS_DOCUMENT = 1 << 31
NOT_LEARNED = 1 << 30


def write_token_file(file: BinaryIO, documents: Iterator[list[int]], texts: list[bytes]) -> str:
    """Returns what it wrote, in words."""
    file.seek(HEADER.size)
    count = size = learned = longest = 0
    for tokens in documents:
        file.write(struct.pack(f"<{len(tokens)}I", *tokens))
        count += 1
        size += len(tokens)
        learned += sum(not token & NOT_LEARNED for token in tokens[1:])
        longest = max(longest, len(tokens))
    if count == 0:
        raise ValueError("the input has no documents")
    file.write(struct.pack(f"<{len(texts)}I", *accumulate(map(len, texts))) + b"".join(texts))
    file.seek(0)
    file.write(HEADER.pack(MARK, VERSION, len(texts), size))
    return f"{size} tokens, {learned} of them to learn, in {count} document{'s' * (count > 1)} of up to {longest}"
