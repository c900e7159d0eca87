#!/usr/bin/env python3
"""Turns text and chats into a token file for train_llama and train_gpt. Needs transformers and jinja2.

A file whose name ends in .jsonl, .ndjson or .json has a document on each line: {"text": ...}, {"messages": [...]} or
{"prompt": ..., "completion": ...}. Any other file is one document of UTF-8 text. Either may be gzipped, as NAME.gz.
"""

import argparse
import gzip
import json
import os
import re
import struct
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

# docs/loaders.md describes the format.
HEADER = struct.Struct("<8sIIQ")
MARK = b"\x89REMATOK"
VERSION = 1
BEGINS_DOCUMENT = 1 << 31
NOT_LEARNED = 1 << 30

JSONL_NAME = re.compile(r"\.(jsonl|ndjson|json)(\.gz)?$", re.IGNORECASE)
ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass
class Document:
    text: str
    learned: list[range] | None = None  # of characters; None means all
    is_chat: bool = False  # its template has written the special tokens


def without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """A table that is exported as JSON has null wherever a row lacks a column."""
    return {key: value for key, value in record.items() if value is not None}


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list):
        raise ValueError('"messages" must be a list')
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise ValueError(f'message {number} needs a "role", one of {", ".join(ROLES)}')
        message = without_nulls(message)
        if message.get("tool_calls"):
            message.setdefault("content", "")
        elif message["role"] == "assistant" and not message.get("content"):
            raise ValueError(f"message {number} is an empty answer")
        if not isinstance(message.get("content"), str):
            raise ValueError(f'message {number} needs a string as its "content"')
        checked.append(message)
    return checked


class Encoder:
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not self.tokenizer.is_fast:
            raise ValueError("it needs a tokenizer.json, to tell where in the text each token lies")
        self.added = tuple(self.tokenizer.get_added_vocab())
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

    def render(self, messages: list[dict[str, Any]], tools: Any, as_prompt: bool) -> str:
        try:
            render = self.tokenizer.apply_chat_template
            return str(render(messages, tools=tools, add_generation_prompt=as_prompt, tokenize=False))
        except Exception as error:  # a template may raise any kind
            raise ValueError(f"the chat template fails: {error}") from error

    def length_of_turn(self, answer: str) -> int:
        """The model stops at its end-of-turn token, so it never writes what the template puts after that."""
        if (end := self.tokenizer.eos_token) and end in answer:
            return answer.rindex(end) + len(end)
        return len(answer.rstrip() if answer.rstrip().endswith(self.added) else answer)

    def chat_documents(self, messages: list[dict[str, Any]], tools: Any, first_learned: int = 1) -> list[Document]:
        """An answer is what the template adds to the prompt that the model would be given for it.

        Some templates rewrite earlier turns, as Qwen 3's drops their reasoning. Such a turn ends its document, and
        comes again in the next one as a part of the prompt.
        """
        if not self.tokenizer.chat_template:
            raise ValueError("the tokenizer has no chat template; name that of the model's chat or instruct version")
        template = self.tokenizer.get_chat_template(tools=tools)
        for key, is_given in ("tools", tools), ("tool_calls", any(m.get("tool_calls") for m in messages)):
            if is_given and key not in template:
                raise ValueError(f'the chat template has no place for "{key}"')
        documents: list[Document] = []
        text, answers = "", list[range]()
        for index in range(first_learned, len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            prompt = self.render(messages[:index], tools, as_prompt=True)
            if answers and not prompt.startswith(text[: answers[-1].stop]):
                documents.append(Document(text, answers, is_chat=True))
                answers = []
            text = self.render(messages[: index + 1], tools, as_prompt=False)
            if text == prompt or not text.startswith(prompt):
                raise ValueError(
                    f"cannot find the answer of message {index + 1}: the chat template does not write it after the "
                    'prompt that asks for it. Write the two yourself, as the strings "prompt" and "completion"'
                )
            answers.append(range(len(prompt), len(prompt) + self.length_of_turn(text[len(prompt) :])))
        if not answers:
            raise ValueError('there is no answer: no message of the role "assistant" follows a prompt')
        return [*documents, Document(text, answers, is_chat=True)]

    def documents(self, record: dict[str, Any]) -> list[Document]:
        """Takes the keys that it uses out of the record."""
        if "messages" in record:
            return self.chat_documents(checked_messages(record.pop("messages")), record.pop("tools", None) or None)
        if "prompt" in record and "completion" in record:
            prompt, completion = record.pop("prompt"), record.pop("completion")
            if not prompt or not completion:
                raise ValueError(f'"{"completion" if prompt else "prompt"}" is empty')
            if isinstance(prompt, list) and isinstance(completion, list):
                messages = checked_messages(prompt + completion)
                return self.chat_documents(messages, record.pop("tools", None) or None, first_learned=len(prompt))
            if isinstance(prompt, str) and isinstance(completion, str):
                return [Document(prompt + completion, [range(len(prompt), len(prompt + completion))])]
            raise ValueError('"prompt" and "completion" must both be strings, or both be lists of messages')
        if "text" not in record:
            raise ValueError(f'it needs "text", "messages", or "prompt" and "completion", but has {list(record)}')
        text = record.pop("text")
        if not isinstance(text, str):
            raise ValueError('"text" must be a string')
        return [Document(text)] if text else []

    def marked_tokens(self, document: Document) -> list[int]:
        if half := re.search("[\ud800-\udfff]", document.text):
            raise ValueError(f"{half.group()!a} is only half of a character")
        encoded = self.tokenizer(
            document.text,
            add_special_tokens=not document.is_chat,
            return_offsets_mapping=document.learned is not None,
            verbose=False,
        )
        tokens: list[int] = encoded["input_ids"]
        if document.learned is not None:
            for index, (start, stop) in enumerate(encoded["offset_mapping"]):
                if not any(start < span.stop and stop > span.start for span in document.learned):
                    tokens[index] |= NOT_LEARNED
        if not document.is_chat:
            if (end := self.tokenizer.eos_token_id) is None:
                raise ValueError("the tokenizer has no token to end a text with")
            if tokens and tokens[-1] & ~NOT_LEARNED == end:
                tokens.pop()
            tokens.append(end)
        tokens[0] |= BEGINS_DOCUMENT
        return tokens


def lines_of(path: Path) -> Iterator[str]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield line.decode("utf-8-sig").replace("\r\n", "\n")
                except UnicodeDecodeError as error:
                    raise ValueError(f"{path}, line {number}: not UTF-8 ({error.reason})") from error
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def documents_of_line(line: str, encoder: Encoder, ignored: list[str]) -> list[Document]:
    try:
        record = json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno} ({error.msg})") from error
    if not isinstance(record, dict):
        raise ValueError("each line must be a JSON object")
    record = {key: value for key, value in without_nulls(record).items() if key not in ignored}
    documents = encoder.documents(record)
    if record:
        raise ValueError(f"unknown keys; to leave them out, give --ignore {','.join([*ignored, *record])}")
    return documents


def tokens_of_file(path: Path, encoder: Encoder, ignored: list[str]) -> Iterator[list[int]]:
    if not JSONL_NAME.search(path.name):
        if text := "".join(lines_of(path)):
            yield encoder.marked_tokens(Document(text))
        return
    for number, line in enumerate(lines_of(path), 1):
        if not line.strip():
            continue
        try:
            yield from map(encoder.marked_tokens, documents_of_line(line, encoder, ignored))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from error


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


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT")
    parser.add_argument("--tokenizer", required=True, help="the model's folder, or its name on Hugging Face's hub")
    parser.add_argument("--output", required=True, type=Path, help="the token file, which is replaced if it exists")
    parser.add_argument("--ignore", default="", metavar="KEY,...", help="keys of each line to leave out, such as id")
    arguments = parser.parse_args(command_line)
    output = arguments.output.resolve()
    for path in arguments.inputs:
        if not path.exists():
            sys.exit(f"error: there is no file {path}")
        if output.exists() and output.samefile(path):
            sys.exit(f"error: {arguments.output} is an input; name another output")
    if output.exists() and not output.is_file():
        sys.exit(f"error: {arguments.output} is not a regular file; name another output")
    try:
        encoder = Encoder(arguments.tokenizer)
    except Exception as error:  # transformers raises many kinds
        sys.exit(f"error: cannot use the tokenizer {arguments.tokenizer}: {error}")

    ignored = [key for key in arguments.ignore.split(",") if key]
    documents = (tokens for path in arguments.inputs for tokens in tokens_of_file(path, encoder, ignored))
    partial = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            summary = write_token_file(file, documents, encoder.texts())
        partial.replace(output)
    except ValueError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: cannot write {arguments.output}: {error.strerror}")
    finally:
        if partial.exists():
            partial.unlink()
    print(f"Wrote {arguments.output}: {summary}")


if __name__ == "__main__":
    main()
