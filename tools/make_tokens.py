#!/usr/bin/env python3
"""Turns text and chats into a token file for train_llama and train_gpt. Needs transformers and jinja2.

An input is JSONL or a JSON array, whose records are {"text": ...}, {"messages": [...]} or {"prompt": ...,
"completion": ...}. Any other file is one document of UTF-8 text. Either may be gzipped, as NAME.gz.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from remat_tokens.encoder import Document, Encoder
from remat_tokens.inputs import JSON_NAME, RECORD_LINE, TABLE_NAME, JsonRecords, lines_of, starts_as_json
from remat_tokens.records import documents_of_record
from remat_tokens.token_file import write_token_file

AS_TEXT = "to learn the file as it is, give --as-text"


def tokens_of_records(records: JsonRecords, encoder: Encoder, ignored: list[str]) -> Iterator[list[int]]:
    for place, record in records:
        try:
            yield from map(encoder.marked_tokens, documents_of_record(record, encoder, ignored))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}") from error


def tokens_of_file(path: Path, encoder: Encoder, ignored: list[str], as_text: bool) -> Iterator[list[int]]:
    if not as_text and TABLE_NAME.search(path.name):
        raise ValueError(f"{path} is a table; export it as JSONL, or, {AS_TEXT}")
    is_json, lines = starts_as_json(lines_of(path))
    if not as_text and JSON_NAME.search(path.name):
        yield from tokens_of_records(JsonRecords(path, lines), encoder, ignored)
    elif not as_text and is_json:
        try:
            yield from tokens_of_records(JsonRecords(path, lines), encoder, ignored)
        except ValueError as error:
            raise ValueError(f"{error}. It is read as JSON, since it starts so; {AS_TEXT}") from error
    elif text := "".join(lines):
        if not as_text and (record := RECORD_LINE.search(text)):
            line = text.count("\n", 0, record.start()) + 1
            print(f"warning: {path} is learned as one text, though line {line} looks like a record", file=sys.stderr)
        yield encoder.marked_tokens(Document(text))


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT")
    parser.add_argument("--tokenizer", required=True, help="the model's folder, or its name on Hugging Face's hub")
    parser.add_argument("--output", required=True, type=Path, help="the token file, which is replaced if it exists")
    parser.add_argument("--ignore", default="", metavar="KEY,...", help="keys of records and messages to leave out")
    parser.add_argument("--as-text", action="store_true", help="learn each input as one text, even JSON or a table")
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
    documents = chain.from_iterable(
        tokens_of_file(path, encoder, ignored, arguments.as_text) for path in arguments.inputs
    )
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
