"""Reads an input as text or as JSON records."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

JSON_NAME = re.compile(r"\.(jsonl|ndjson|json)(\.gz)?$", re.IGNORECASE)
TABLE_NAME = re.compile(r"\.(csv|tsv|parquet|arrow|xlsx)(\.gz)?$", re.IGNORECASE)
JSON_START = re.compile(r"""[\s\[]*\{\s*["'“]""")
RECORD_LINE = re.compile(r'^[ \t\[]*\{\s*"(messages|prompt|text)"\s*:', re.MULTILINE)
BETWEEN_RECORDS = re.compile(r"[\s,]*")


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


def starts_as_json(lines: Iterator[str]) -> tuple[bool, Iterator[str]]:
    """Also gives the lines back, since a pipe can be read only once."""
    start = []
    for line in lines:
        start.append(line)
        if re.search(r"[^\s\[{]", line):
            break
    return bool(JSON_START.match("".join(start))), chain(start, lines)


def object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made: dict[str, Any] = {}
    for key, value in pairs:
        if key in made and made[key] != value:
            raise ValueError(f'an object has the key "{key}" twice')
        made[key] = value
    return made


def constant_of(name: str) -> float | None:
    """The rows of a pandas table have NaN for what is missing."""
    return None if name == "NaN" else float(name)


class JsonRecords:
    """The values of a file, or the items of its array, however they are laid out in lines.

    It holds only the lines of about one record at a time.
    """

    def __init__(self, path: Path, lines: Iterator[str]) -> None:
        self.path, self.lines = path, lines
        self.decoder = json.JSONDecoder(object_pairs_hook=object_of, parse_constant=constant_of)
        self.text, self.position = "", 0
        self.line = 1  # of the position

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Each record, after its place in words."""
        item = None  # counts within an array
        while mark := self.next_mark():
            if mark == ("[" if item is None else "]"):
                item = 0 if item is None else None
                self.move_to(self.position + 1)
                continue
            place = f"{self.path}, line {self.line}"
            if item is not None:
                item += 1
                place += f", item {item}"
            yield place, self.decode(place)
        if item is not None:
            raise ValueError(f'{self.path} is cut off: its array has no "]" after item {item}')

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def read_more(self) -> bool:
        """Doubles what is left to decode, so that a record of many lines takes few tries."""
        more, wanted = [], len(self.text) - self.position
        for line in self.lines:
            more.append(line)
            if (wanted := wanted - len(line)) < 0:
                break
        if more:
            line_start = self.text.rfind("\n", 0, self.position) + 1  # for the column of a fault
            self.text, self.position = self.text[line_start:] + "".join(more), self.position - line_start
        return bool(more)

    def next_mark(self) -> str:
        """The character that begins the next record or bracket, or "" at the end."""
        while True:
            if gap := BETWEEN_RECORDS.match(self.text, self.position):
                self.move_to(gap.end())
            if self.position < len(self.text) or not self.read_more():
                return self.text[self.position : self.position + 1]

    def decode(self, place: str) -> Any:
        while True:
            try:
                record, end = self.decoder.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                fault = error
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{place}: {error}") from error
            else:
                self.move_to(end)
                return record
            # No token of JSON spans lines, so a record that goes on fails at the very end.
            if fault.pos < len(self.text) or not self.read_more():
                raise ValueError(self.words_for(fault))

    def words_for(self, fault: json.JSONDecodeError) -> str:
        position = fault.pos
        # A record that runs into the next one, or into the file's end, is at fault where it stops.
        if position == len(self.text) or self.text.startswith("\n{", position - 1):
            position = len(self.text[:position].rstrip())
        self.move_to(position)
        column = position - self.text.rfind("\n", 0, position)
        found = self.text[position : position + 20].partition("\n")[0]
        where = f"at {found!r}" if found else "at the end of the line"
        return f"{self.path}, line {self.line}: not JSON at column {column} ({fault.msg.removesuffix(' at')} {where})"
