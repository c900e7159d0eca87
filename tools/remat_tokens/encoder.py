"""Turns documents into marked tokens."""

import json
import re
from dataclasses import dataclass

from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from .token_file import BEGINS_DOCUMENT, NOT_LEARNED


@dataclass
class Document:
    text: str
    learned: list[range] | None = None  # of characters; None means all
    is_chat: bool = False  # its template has written the special tokens


class Encoder:
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not self.tokenizer.is_fast:
            raise ValueError("it needs a tokenizer.json, to tell where in the text each token lies")
        self.added = tuple(self.tokenizer.get_added_vocab())
        self.special = tuple(token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        # For a model's folder that lacks the tokenizer's files, transformers makes up an empty one.
        if len(self.tokenizer) <= len(self.added):
            raise ValueError("it has no vocabulary")

    def texts(self) -> list[bytes]:
        """The bytes of each token. Decoding would lose those that are a part of a character."""
        decoder = json.dumps(json.loads(self.tokenizer.backend_tokenizer.to_str())["decoder"])
        byte_of = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}
        added = set(self.added)

        def text_of(token: str) -> bytes:
            if '"ByteLevel"' in decoder:
                return token.encode() if token in added else b"".join(byte_of.get(c, c.encode()) for c in token)
            if '"ByteFallback"' in decoder and re.fullmatch("<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            # A first token would lose its leading space.
            return str(self.tokenizer.convert_tokens_to_string(["a", token]))[1:].encode()

        texts = {number: text_of(token) for token, number in self.tokenizer.get_vocab().items()}
        return [texts.get(number, b"") for number in range(max(texts) + 1)]

    def marked_tokens(self, document: Document) -> list[int]:
        if half := re.search("[\ud800-\udfff]", document.text):
            raise ValueError(f"{half.group()!a} is only half of a character")
        text = document.text
        if not document.is_chat:
            if self.tokenizer.eos_token is None:
                raise ValueError("the tokenizer has no token to end a text with")
            # A text that a template has rendered may have a line break after its end.
            if text.rstrip().endswith(self.tokenizer.eos_token):
                text = text.rstrip()
        encoded = self.tokenizer(
            text,
            add_special_tokens=not document.is_chat,
            return_offsets_mapping=document.learned is not None,
            return_special_tokens_mask=True,
            verbose=False,
        )
        tokens: list[int] = encoded["input_ids"]
        # The tokenizer adds its BOS even to a text that has one.
        has_two_starts = encoded["special_tokens_mask"][:2] == [1, 0] and tokens[0] == tokens[1]
        if document.learned is not None:
            for index, (start, stop) in enumerate(encoded["offset_mapping"]):
                if not any(start < span.stop and stop > span.start for span in document.learned):
                    tokens[index] |= NOT_LEARNED
        if has_two_starts:
            del tokens[0]
        if not document.is_chat:
            while tokens and tokens[-1] & ~NOT_LEARNED == self.tokenizer.eos_token_id:
                tokens.pop()
            tokens.append(self.tokenizer.eos_token_id)
        tokens[0] |= BEGINS_DOCUMENT
        return tokens
