"""Turns a JSON record into documents."""

from typing import Any

from .chats import ChatTemplate
from .encoder import Document, Encoder
from .messages import checked_messages, checked_tools, given_keys


def take_documents(record: dict[str, Any], encoder: Encoder, ignored: list[str]) -> list[Document]:
    """Takes the keys that it uses out of the record."""

    def of_chat(given: Any, first_learned: int) -> list[Document]:
        messages = checked_messages(given, ignored)
        template = ChatTemplate(encoder.tokenizer, encoder.special, checked_tools(record.pop("tools", None)))
        return template.documents(messages, first_learned)

    if "messages" in record:
        return of_chat(record.pop("messages"), first_learned=1)
    if "prompt" in record and "completion" in record:
        prompt, completion = record.pop("prompt"), record.pop("completion")
        if not prompt or not completion:
            raise ValueError(f'"{"completion" if prompt else "prompt"}" is empty')
        if isinstance(prompt, list) and isinstance(completion, list):
            return of_chat(prompt + completion, first_learned=len(prompt))
        if isinstance(prompt, str) and isinstance(completion, str):
            return [Document(prompt + completion, [range(len(prompt), len(prompt + completion))])]
        raise ValueError('"prompt" and "completion" must both be strings, or both be lists of messages')
    if "text" not in record:
        raise ValueError(f'it needs "text", "messages", or "prompt" and "completion", but has {list(record)}')
    text = record.pop("text")
    if not isinstance(text, str):
        raise ValueError('"text" must be a string')
    return [Document(text)] if text else []


def documents_of_record(record: Any, encoder: Encoder, ignored: list[str]) -> list[Document]:
    if not isinstance(record, dict):
        raise ValueError("each record must be a JSON object")
    record = given_keys(record, ignored)
    documents = take_documents(record, encoder, ignored)
    if record:
        raise ValueError(f"unknown keys; to leave them out, give --ignore {','.join([*ignored, *record])}")
    return documents
