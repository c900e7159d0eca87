"""Finds what a model should write for each answer of a chat, by rendering its chat template."""

import json
import re
from dataclasses import dataclass
from typing import Any

from .encoder import Document
from .messages import Message, function_of, given_keys, with_arguments

# Stand-ins, which show where a template puts a message's content.
PROMPT_END, CONTENT = "remat0prompt0end", "remat0answer0content"


def rest_after(text: str, start: str) -> str | None:
    """What follows `start`, if the text begins with it but for white space."""
    if text.startswith(start):
        return text[len(start) :]
    pattern = "".join(rf"\s*{re.escape(letter)}" for letter in start if not letter.isspace())
    match = re.match(pattern + r"\s*" * start[-1:].isspace(), text)
    return text[match.end() :] if match else None


def has_all_calls(text: str, message: Message) -> bool:
    return all(str(function_of(call).get("name", "")) in text for call in message.get("tool_calls", []))


@dataclass
class Turn:
    """An answer as the template writes it. All but `closing` start at the same place in the chat."""

    prompt: str  # up to where the model takes over
    text: str  # up to the end of the answer's turn
    opening: str  # up to the answer's content
    closing: str  # what follows the content

    def restore(self, content: str) -> None:
        """Some templates cut the reasoning off even the last answer, since they are meant only for a chat's history."""
        if not (self.text.startswith(self.opening) and self.text.endswith(self.closing)):
            return
        kept = self.text.removesuffix(self.closing)[len(self.opening) :].strip()
        cut = content.rstrip().removesuffix(kept).strip() if content.rstrip().endswith(kept) else ""
        # There is no place for it if the template has itself closed the reasoning.
        if cut and not self.opening.rstrip().endswith(cut.rpartition("<")[2]):
            self.text = self.opening + content + self.closing

    def answer(self) -> str | None:
        """What the model should write after the prompt."""
        if (answer := rest_after(self.text, self.prompt)) is not None:
            return answer
        # The prompt may begin the answer for the model, as with <think>.
        prefill, answer = rest_after(self.prompt, self.opening), rest_after(self.text, self.opening)
        if prefill is None or answer is None:
            return None
        if tag := re.fullmatch(r"\s*<([\w:]+)>\s*", prefill):
            return answer if f"</{tag[1]}>" in answer else f"\n</{tag[1]}>\n\n{answer}"
        # An answer cannot open a block that the prompt has already closed.
        return None if any(tag in answer for tag in re.findall("<[^<>]+>", prefill)) else answer


class ChatTemplate:
    """A tokenizer's template, with the tools of one chat."""

    def __init__(self, tokenizer: Any, special: tuple[str, ...], tools: list[dict[str, Any]] | None) -> None:
        if not tokenizer.chat_template:
            raise ValueError("the tokenizer has no chat template; name that of the model's chat or instruct version")
        self.tokenizer, self.special, self.tools = tokenizer, special, tools
        self.source: str = tokenizer.get_chat_template(tools=tools)
        self.end: str | None = tokenizer.eos_token
        if tools and not self.reads("tools"):
            raise ValueError('the chat template has no place for "tools"')

    def reads(self, key: str) -> bool:
        return bool(re.search(rf"\b{re.escape(key)}\b", self.source))

    def render(self, messages: list[Message], as_prompt: bool = False) -> str:
        try:
            render = self.tokenizer.apply_chat_template
            return str(render(messages, tools=self.tools, add_generation_prompt=as_prompt, tokenize=False))
        except Exception as error:  # a template may raise any kind
            raise ValueError(f"the chat template fails: {error}") from error

    def encodes_arguments(self, history: list[Message], answer: Message) -> bool:
        """Most templates take a call's arguments as an object. Some join them to a string, or just print them."""
        stand_in = {CONTENT: ""}
        try:
            return str(stand_in) not in self.render([*history, with_arguments(answer, lambda _: stand_in)])
        except ValueError:
            return False

    def fitted(self, history: list[Message], given: Message) -> Message:
        """The answer as this template needs it."""
        answer = given_keys(given, ["weight"])
        if self.end and answer["content"].rstrip().endswith(self.end):
            answer["content"] = answer["content"].rstrip().removesuffix(self.end)
        if "tool_calls" in answer and not self.encodes_arguments(history, answer):
            answer = with_arguments(answer, lambda arguments: json.dumps(arguments, ensure_ascii=False))
        # A key that the template passes over may hold a part of the answer, or say that it is not to be learned.
        for key, value in answer.items():
            if key in ("role", "content", "name") or value in ("", [], {}) or self.reads(key):
                continue
            # transformers gives some keys a second name.
            if self.render([*history, answer]) == self.render([*history, given_keys(answer, [key])]):
                raise ValueError(
                    f'the chat template has no place for "{key}" of message {len(history) + 1}; to leave it out, '
                    f"add {key} to --ignore"
                )
        return answer

    def turn(self, history: list[Message], answer: Message, prompt: str) -> Turn | None:
        stand_in = {**answer, "content": CONTENT} if answer["content"] else {"role": "assistant", "content": CONTENT}
        text = self.render([*history, answer])
        if text.startswith(prompt):
            outline = self.render([*history, stand_in])
        else:
            # An answer may change what comes before it, as when the system message goes only into a last question.
            # So compare only what follows the message before it.
            history = [*history[:-1], {**history[-1], "content": history[-1]["content"] + PROMPT_END}]
            wholes = self.render(history, True), self.render([*history, answer]), self.render([*history, stand_in])
            if not all(PROMPT_END in whole for whole in wholes):
                return None
            prompt, text, outline = (whole.rpartition(PROMPT_END)[2] for whole in wholes)
        opening, found, closing = outline.rpartition(CONTENT)
        if not found and "tool_calls" not in answer:
            return None
        turn = Turn(prompt, text, opening, closing)
        if found and answer["content"]:
            turn.restore(answer["content"])
        return turn

    def length_of_turn(self, answer: str, closing: str | None) -> int | None:
        """The model stops at its end-of-turn token, so it never writes what the template puts after that."""
        tail = answer if closing is None else closing
        if self.end and self.end in tail:
            return answer.rindex(self.end) + len(self.end)
        if closing is None:  # special tokens may frame a call, so only one at the very end counts
            return len(answer.rstrip()) if answer.rstrip().endswith(self.special) else None
        start = len(answer) - len(closing)
        return min((answer.index(token, start) + len(token) for token in self.special if token in tail), default=None)

    def answer_to(self, history: list[Message], message: Message, prompt: str) -> tuple[str, int]:
        """The text that follows the prompt, and how much of it is learned."""
        turn = self.turn(history, message, prompt)
        if not turn or not (answer := turn.answer()):
            raise ValueError(
                f"cannot find the answer of message {len(history) + 1}: the chat template does not write it after the "
                'prompt that asks for it. Write the two yourself, as the strings "prompt" and "completion"'
            )
        if not has_all_calls(answer, message):
            raise ValueError(f"the chat template leaves out a tool call of message {len(history) + 1}")
        is_plain = "tool_calls" not in message and answer.endswith(turn.closing)
        if length := self.length_of_turn(answer, turn.closing if is_plain else None):
            return answer, length
        # Otherwise the model would never stop.
        if not self.end:
            raise ValueError("neither the chat template nor the tokenizer has a token to end an answer with")
        return answer + self.end, len(answer + self.end)

    def documents(self, messages: list[Message], first_learned: int = 1) -> list[Document]:
        """Each answer follows the very prompt that the model would be given for it.

        Some templates rewrite earlier turns, as Qwen 3's drops their reasoning. Such a turn ends its document, and
        comes again in the next one as a part of the prompt.
        """
        if not any(message["role"] == "assistant" for message in messages[first_learned:]):
            raise ValueError('there is no answer: no message of the role "assistant" follows a prompt')
        documents: list[Document] = []
        history: list[Message] = []
        text, answers = "", list[range]()
        for index, given in enumerate(messages):
            message = self.fitted(history, given) if given["role"] == "assistant" else given
            if given["role"] == "assistant" and index >= first_learned and given.get("weight", 1):
                prompt = self.render(history, as_prompt=True)
                if answers and not prompt.startswith(text[: answers[-1].stop]):
                    documents.append(Document(text, answers, is_chat=True))
                    answers = []
                answer, length = self.answer_to(history, message, prompt)
                text = prompt + answer
                answers.append(range(len(prompt), len(prompt) + length))
            history.append(message)
        return [*documents, Document(text, answers, is_chat=True)] if answers else []
