#!/usr/bin/env python3
"""Tests tools/make_tokens.py.

Needs transformers; exits with 77 without it. Two tokenizers come from Hugging Face's hub, and their tests are skipped
if it cannot be reached. PYTHONPATH must name tests/support.
"""

import contextlib
import gzip
import io
import itertools
import json
import os
import re
import struct
import sys
import unittest
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tools"))
try:
    import make_tokens
    import tokenizers
    import transformers
except ImportError as error:
    print(f"NOT CHECKED: {error}")
    sys.exit(77)

from program_test import REMAT, ProgramTest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
TEXT = "Naïve  café,\n\t日本語 🙂 the end."

# As Llama 2's: spaces around the answer, no prompt of its own for it, and a rule about roles.
INST_TEMPLATE = """{% for m in messages %}
{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}
{{ bos_token + '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + ' ' + eos_token }}
{%- endfor %}"""
# As Qwen 3's: only the last answer keeps its reasoning.
REASONING_TEMPLATE = """{% for tool in tools or [] %}{{ tool.name }};{% endfor %}
{% for m in messages %}{{ m.role }}:{{ m.content if loop.last else m.content.split('</think>')[-1] }}
{%- for call in m.tool_calls %}{{ call.name }}(){% endfor %}</s>
{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""
# As Mistral 0.3's and Nemo's: the system message goes into a question that ends the chat, and otherwise nowhere.
MOVING_TEMPLATE = """{{ bos_token }}{% for m in messages if m.role != 'system' %}
{% if m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}
{%- elif loop.last and messages[0].role == 'system' %}[Q]{{ messages[0].content }}|{{ m.content }}[A]
{%- else %}[Q]{{ m.content }}[A]{% endif %}{% endfor %}"""
# As DeepSeek-R1-Distill's: the prompt opens the reasoning, which is cut off every answer. Calls are written only if
# there is no content, and their arguments must be a string.
THINKING_TEMPLATE = """{{ bos_token }}{% for m in messages %}
{% if m.role != 'assistant' %}<{{ m.role }}>{{ m.content }}
{%- elif not m.content %}<bot>{% for c in m.tool_calls %}{{ c.function.name + '=' + c.function.arguments }}
{%- endfor %}</s>
{%- else %}<bot>{{ m.content.split('</think>')[-1] }}</s>{% endif %}{% endfor %}
{{ '<bot><think>\n' if add_generation_prompt }}"""
CALLING_TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.parameters | tojson }}{% endfor %}
{% for m in messages %}{{ m.content }}{% if m.tool_calls is defined %}calls{% endif %}
{% for c in m.tool_calls %}{{ c.function.name }}{% set a = c.function.arguments %}ARGUMENTS{% endfor %}
{{ ':' if m.role == 'user' else '</s>' }}{% endfor %}"""


def call_of(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": arguments}}]}


def messages(*contents):
    return [{"role": r, "content": c} for r, c in zip(itertools.cycle(["user", "assistant"]), contents)]


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


class TokenFile:
    """Reads the format as docs/loaders.md describes it."""

    def __init__(self, content):
        mark, version, vocabulary, size = struct.unpack_from("<8sIIQ", content)
        assert (mark, version) == (b"\x89REMATOK", 1)
        self.stored = struct.unpack_from(f"<{size}I", content, 24)
        self.tokens = [number % 2**30 for number in self.stored]
        ends = struct.unpack_from(f"<{vocabulary}I", content, 24 + 4 * size)
        joined = content[24 + 4 * (size + vocabulary) :]
        assert len(joined) == ends[-1]
        self.texts = [joined[start:end] for start, end in zip((0, *ends), ends, strict=False)]

    def documents(self):
        """Their texts, with braces around what is learned."""
        documents = []
        for number, token in zip(self.stored, self.tokens, strict=True):
            if number >> 31:
                documents.append(b"")
            documents[-1] += self.texts[token] if number >> 30 & 1 else b"{" + self.texts[token] + b"}"
        return [document.replace(b"}{", b"").decode() for document in documents]


class MakeTokens(ProgramTest):
    def setUp(self):
        super().setUp()
        self.addCleanup(os.chdir, Path.cwd())
        os.chdir(self.folder)

    def published(self, repository):
        return self.download(repository, "config.json", "tokenizer_config.json", "tokenizer.json")

    def sentencepiece(self, template=INST_TEMPLATE, **options):
        """Llama 2's kind of tokenizer, with few words."""
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁the", "▁t", "he", "▁the"]
        tokenizer = transformers.LlamaTokenizer(
            vocab={piece: number for number, piece in enumerate(pieces)},
            merges=[("▁", "t"), ("h", "e"), ("▁t", "he")],
            add_bos_token=True,
            **options,
        )
        tokenizer.chat_template = template
        tokenizer.save_pretrained("sentencepiece")
        return "sentencepiece"

    def make(self, tokenizer, content, *more, name="data.jsonl", output="out"):
        Path(name).write_bytes(content)
        with contextlib.redirect_stdout(io.StringIO()) as self.printed:
            make_tokens.main(["--tokenizer", str(tokenizer), "--output", output, name, *more])
        return TokenFile(self.read(output))

    def assert_refused(self, message, *arguments, **options):
        with self.assertRaises(SystemExit) as raised:
            self.make(*arguments, **options)
        self.assertRegex(raised.exception.code, f"^error: .*{message}")

    def test_chats_with_a_published_template(self):
        folder = self.published(SMOL)
        # The first answer is also in its question, and a token joins the second one to its prompt.
        chats = [
            messages("Say yes", "yes", TEXT, "\n\n" + TEXT),
            [{"role": "system", "content": "Hi"}, *messages(*"ab")],
        ]
        file = self.make(folder, jsonl(*({"messages": chat} for chat in chats)))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.assertEqual(file.tokens, sum(tokenizer.apply_chat_template(chats, return_dict=False), []))
        self.assertEqual(
            [re.findall("{(.*?)}", document, re.DOTALL) for document in file.documents()],
            [["yes<|im_end|>", f"\n\n\n{TEXT}<|im_end|>"], ["b<|im_end|>"]],
        )

    def test_text_with_byte_level_tokens(self):
        folder = self.published(GPT2)
        file = self.make(folder, TEXT.encode(), name="book.txt")
        self.assertEqual(
            file.tokens, [*tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode(TEXT).ids, 50256]
        )
        self.assertEqual(file.documents(), [f"{{{TEXT}<|endoftext|>}}"])
        self.assertEqual(len(file.texts), 50257)
        self.assertEqual(sorted(file.texts[:256]), [bytes([byte]) for byte in range(256)])

    def test_added_tokens_are_not_in_the_byte_alphabet(self):
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        tokenizer = transformers.GPT2Tokenizer(vocab={c: number for number, c in enumerate(letters)}, merges=[])
        tokenizer.add_tokens(["<é>"])
        tokenizer.save_pretrained("added")
        file = self.make("added", jsonl({"text": "é<é>"}))
        self.assertEqual(
            [file.texts[token] for token in file.tokens], [b"\xc3", b"\xa9", "<é>".encode(), b"<|endoftext|>"]
        )

    def test_every_form_with_sentencepiece(self):
        records = [
            {"text": TEXT},
            {"text": "ended</s>"},
            {"text": ""},
            {"prompt": "Say:", "completion": " the end"},
            {"messages": messages("q", "the", "r", "é", "unanswered"), "tools": None},
            {"prompt": messages(*"abc"), "completion": messages(*"cd")[1:]},
        ]
        expected = [
            f"{{<s> {TEXT}</s>}}",
            "{<s> ended</s>}",
            "<s> Say:{ the end</s>}",
            "<s>[INST] q [/INST]{ the </s>}<s>[INST] r [/INST]{ é </s>}",
            "<s>[INST] a [/INST] b </s><s>[INST] c [/INST]{ d </s>}",
        ]
        self.assertEqual(self.make(self.sentencepiece(), jsonl(*records)).documents(), expected)
        self.assertIn("in 5 documents", self.printed.getvalue())

    def test_a_tokenizer_that_ends_texts_itself(self):
        file = self.make(self.sentencepiece(add_eos_token=True), jsonl({"prompt": "a", "completion": "b"}))
        self.assertEqual(file.documents(), ["<s> a{b</s>}"])

    def test_a_template_that_rewrites_turns(self):
        chat = messages("a", "<think>x</think>b", "c", "d", "e", "<think>y</think>f")
        self.assertEqual(
            self.make(self.sentencepiece(REASONING_TEMPLATE), jsonl({"messages": chat})).documents(),
            [
                " user:a</s>\nassistant:{<think>x</think>b</s>}\n",
                " user:a</s>\nassistant:b</s>\nuser:c</s>\nassistant:{d</s>}\n"
                "user:e</s>\nassistant:{<think>y</think>f</s>}\n",
            ],
        )

    def documents_of_chat(self, template, chat, *flags, **more):
        return self.make(self.sentencepiece(template), jsonl({"messages": chat, **more}), *flags).documents()

    def test_a_text_that_has_its_special_tokens_gets_no_more(self):
        records = [{"text": "<s>a</s>"}, {"text": "<s>a</s>\n"}, {"prompt": "<s>a", "completion": "b</s>"}]
        for adds_end in (False, True):
            file = self.make(self.sentencepiece(add_eos_token=adds_end), jsonl(*records))
            self.assertEqual(file.documents(), ["{<s>a</s>}", "{<s>a</s>}", "<s>a{b</s>}"])
        self.assertEqual(self.documents_of_chat(MOVING_TEMPLATE, messages("a", "b</s>")), ["<s>[Q]a[A]{ b</s>}"])

    def test_an_answer_of_weight_0_is_only_a_prompt(self):
        def weighted(*weights):
            return [{**m, "weight": weight} for m, weight in zip(messages(*"abcd"), weights, strict=True)]

        for weights, expected in [
            ((None, 0, 0, 1), "<s>[Q]a[A] b</s>[Q]c[A]{ d</s>}"),
            ((float("nan"), "0", "0", "1"), "<s>[Q]a[A] b</s>[Q]c[A]{ d</s>}"),
            ((None, 1.0, None, False), "<s>[Q]a[A]{ b</s>}"),
        ]:
            self.assertEqual(self.documents_of_chat(MOVING_TEMPLATE, weighted(*weights)), [expected])
        content = jsonl({"messages": weighted(0, 0, 0, 0)}, {"text": "e"})
        self.assertEqual(self.make(self.sentencepiece(), content).documents(), ["{<s> e</s>}"])
        for weights, message in [
            ((0, 0.5, 0, 1), "0.5, but"),
            ((0, "no", 0, 1), '"no", but'),
            ((1, 1, 1, 1), "only ans"),
        ]:
            self.assert_refused(f'"weight" .*{message}', self.sentencepiece(), jsonl({"messages": weighted(*weights)}))

    def test_a_key_of_an_answer_is_not_dropped_in_silence(self):
        for key, value in ("train", False), ("reasoning_content", "x"):
            chat = [*messages("a"), {"role": "assistant", "content": "b", "name": "c", "annotations": [], key: value}]
            self.assert_refused(f'no place for "{key}" of message 2', self.sentencepiece(), jsonl({"messages": chat}))
            self.assertEqual(self.documents_of_chat(MOVING_TEMPLATE, chat, f"--ignore={key}"), ["<s>[Q]a[A]{ b</s>}"])

    def test_a_template_that_moves_the_system_message(self):
        chat = [{"role": "system", "content": "S"}, *messages("a", "a ", "a", "[A]")]
        self.assertEqual(
            self.documents_of_chat(MOVING_TEMPLATE, chat),
            ["<s>[Q]S|a[A]{ a</s>}", "<s>[Q]a[A] a</s>[Q]S|a[A]{ [A]</s>}"],
        )
        self.assertEqual(self.documents_of_chat(MOVING_TEMPLATE, chat[1:]), ["<s>[Q]a[A]{ a</s>}[Q]a[A]{ [A]</s>}"])

    def test_a_template_whose_prompt_opens_the_reasoning(self):
        for content, learned in [
            ("<think>\nx\n</think>\n\nb", "x\n</think>\n\nb"),
            ("<think>x</think>b", "x</think>b"),
            ("x</think>b", "x</think>b"),
            ("<tt>b", "\n</think>\n\n<tt>b"),
        ]:
            documents = self.documents_of_chat(THINKING_TEMPLATE, messages("a", content))
            self.assertEqual(documents, [f"<s><user>a<bot><think>\n{{{learned}</s>}}"])
        chat = messages("a", "<think>x</think>b", "c", "<think>y</think>d")
        self.assertEqual(
            self.documents_of_chat(THINKING_TEMPLATE, chat)[1:],
            ["<s><user>a<bot>b</s><user>c<bot><think>\n{y</think>d</s>}"],
        )

    def test_reasoning_that_a_template_cuts_off_is_learned(self):
        template = THINKING_TEMPLATE.replace("<think>\n", "")
        documents = self.documents_of_chat(template, messages("a", "<think>x</think>b"))
        self.assertEqual(documents, ["<s><user>a<bot>{<think>x</think>b</s>}"])

    def test_a_template_whose_prompt_closes_the_reasoning(self):
        template = THINKING_TEMPLATE.replace("<think>\n", "<think></think>")
        self.assertEqual(self.documents_of_chat(template, messages(*"ab")), ["<s><user>a<bot><think></think>{b</s>}"])
        content = jsonl({"messages": messages("a", "<think>x</think>b")})
        self.assert_refused("cannot find the answer of message 2", self.sentencepiece(template), content)
        never_thinks = THINKING_TEMPLATE.replace("<think>\n", "").replace("<bot>", "<bot></think>")
        documents = self.make(self.sentencepiece(never_thinks), content).documents()
        self.assertEqual(documents, ["<s><user>a<bot></think>{b</s>}"])

    def test_arguments_are_encoded_once(self):
        arguments, text = {"at": "é", "far": True}, '{"at": "é", "far": true}'
        for given in (arguments, json.dumps(arguments, separators=",:")):
            chat = [*messages("a"), call_of(given)]
            for way, written in [
                ("{{ a | tojson }}", text),
                ("{{ a }}", text),
                ("{{ a if a is string else a | tojson }}", text),
                ("{% for key, value in a | items %}{{ key }};{% endfor %}", "at;far;"),
            ]:
                (document,) = self.documents_of_chat(CALLING_TEMPLATE.replace("ARGUMENTS", way), chat)
                self.assertEqual(document, f" a:{{callslook{written}</s>}}")
            self.assertEqual(
                self.documents_of_chat(THINKING_TEMPLATE, chat),
                [f"<s><user>a<bot><think>\n{{\n</think>\n\nlook={text}</s>}}"],
            )
        content = jsonl({"messages": [*messages("a"), {**call_of(arguments), "content": "b"}]})
        self.assert_refused("leaves out a tool call of message 2", self.sentencepiece(THINKING_TEMPLATE), content)

    def test_tools_as_strings_of_json_and_an_empty_list_of_calls(self):
        chat = [*messages("a"), {"role": "assistant", "content": "b", "tool_calls": []}]
        tools = json.dumps([{"function": {"parameters": json.dumps({"type": "object"})}}])
        self.assertEqual(self.documents_of_chat(CALLING_TEMPLATE, chat, tools=tools), [' {"type": "object"}a:{b</s>}'])

    def test_where_an_answer_ends(self):
        for after, expected in [("</s>\nA:", "b</s>}\nA:"), ("<unk><s>A:", "b<unk>}<s>A:"), ("\n\n", "b\n\n</s>}")]:
            template = "{% for m in messages %}{{ m.content }}{{ ':' if m.role == 'user' else " + repr(after) + " }}"
            file = self.make(self.sentencepiece(template + "{% endfor %}"), jsonl({"messages": messages(*"ab")}))
            self.assertEqual(file.documents(), [" a:{" + expected])

    def test_tools(self):
        call = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
        chat = [*messages("a"), call, {"role": "tool", "content": "3"}, {"role": "assistant", "content": "b"}]
        content = jsonl({"messages": chat, "tools": [{"name": "add"}]})
        self.assertEqual(
            self.make(self.sentencepiece(REASONING_TEMPLATE), content).documents(),
            [" add;user:a</s>\nassistant:{add()</s>}\ntool:3</s>\nassistant:{b</s>}\n"],
        )
        self.assert_refused('line 1: .* no place for "tools"', self.sentencepiece(), content)
        self.assert_refused('line 1: .* no place for "tool_calls"', self.sentencepiece(), jsonl({"messages": chat}))

    def test_tokenizers_that_do_not_serve(self):
        content = jsonl({"messages": messages(*"ab")})
        self.assert_refused("line 1: the tokenizer has no chat template", self.sentencepiece(None), content)
        unanswerable = REASONING_TEMPLATE.replace("assistant:", "model:")
        self.assert_refused("line 1: cannot find the answer of message 2", self.sentencepiece(unanswerable), content)
        transformers.GPT2Config().save_pretrained("only_config")
        self.assert_refused("cannot use the tokenizer only_config", "only_config", content)

    def test_a_bad_line_is_named_and_changes_nothing(self):
        tokenizer = self.sentencepiece()
        good = jsonl({"text": "a"})
        self.make(tokenizer, good)
        before = self.files()
        for line, message in [
            (b'{"text": "a",\n', "not JSON at column 14"),
            (b'{"text": "caf\xe9"}\n', "not UTF-8"),
            (b'{"text": "\\ud83d"}\n', "half of a character"),
            (b"[" * 200000 + b"\n", "recursion"),
            (jsonl(["a"]), "JSON object"),
            (b'{"text": "a\n', "not JSON at column 12"),
            (b'{"text": "a", "text": "b"}\n', 'the key "text" twice'),
            (jsonl({"messages": [*messages("a"), call_of("{'a': 1}")]}), '"arguments" in message 2 .* not JSON'),
            (jsonl({"messages": [*messages("a"), call_of("[1]")]}), '"arguments" in message 2 must be an object'),
            (jsonl({"messages": messages(*"ab"), "tools": {"name": "a"}}), '"tools" must be a list'),
            (b"```json\n", "not JSON at column 1 .*```json"),
            (jsonl({"messages": [{"role": "human", "content": "a"}]}), "needs a .role.* but has 'human'"),
            (jsonl({"txt": "a"}), "needs .* but has .*txt"),
            (jsonl({"text": "a", "id": 1, "url": ""}), "unknown keys.* --ignore id,url"),
            (jsonl({"text": 1}), "must be a string"),
            (jsonl({"prompt": "a", "completion": ""}), '"completion" is empty'),
            (jsonl({"prompt": "a", "completion": messages("b")}), "both be strings"),
            (jsonl({"messages": "a"}), "must be a list"),
            (jsonl({"messages": messages("a")}), "no answer"),
            (jsonl({"messages": messages("a", "")}), "message 2 is an empty answer"),
            (jsonl({"messages": messages(["a"], "b")}), "message 1 needs a string"),
            (jsonl({"messages": [{"from": "human", "value": "a"}]}), 'message 1 needs a "role"'),
            (jsonl({"messages": messages("a") + messages(*"ab")}), "template fails: roles must alternate"),
        ]:
            with self.subTest(message):
                self.assert_refused(
                    f"data.jsonl, line 3(, item 1)?: .*{message}", tokenizer, good + b"\n" + line + good
                )
                Path("data.jsonl").write_bytes(good)
                self.assertEqual(self.files(), before)
        self.assert_refused("book.txt, line 2: not UTF-8", tokenizer, b"a\n\xff", name="book.txt")

    def test_untidy_files_give_the_same_tokens(self):
        tokenizer = self.sentencepiece()
        lines = jsonl({"text": "a\u2028b"}, {"messages": messages(*"ab")})
        clean = self.make(tokenizer, lines).stored
        untidy = b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n \r\n", 1).rstrip()
        self.assertEqual(self.make(tokenizer, untidy).stored, clean)
        self.assertEqual(self.make(tokenizer, gzip.compress(untidy), name="DATA.JSONL.GZ").stored, clean)
        self.assertEqual(self.make(tokenizer, lines.replace(b'{"t', b'{"id": 1, "t'), "--ignore=id").stored, clean)
        self.assertEqual(self.make(tokenizer, lines.replace(b'"assistant"', b'"Assistant "')).stored, clean)
        text = self.make(tokenizer, b"\xef\xbb\xbfa\r\n\r\nb", "data.jsonl", "--ignore=id", name="book.txt")
        self.assertEqual(text.stored, self.make(tokenizer, jsonl({"text": "a\n\nb"})).stored + clean)

    def test_records_in_any_layout_and_under_any_name(self):
        tokenizer = self.sentencepiece()
        records = [{"messages": messages("a]", "[b,")}, {"text": "c\n{"}] * 20
        clean = self.make(tokenizer, jsonl(*records)).stored
        for layout in [
            jsonl(*records).decode(),
            json.dumps(records),
            "\ufeff\n" + json.dumps(records, indent=2).replace("\n", "\r\n"),
            "\n".join(json.dumps(record, indent=1) for record in records),
            "[\n" + jsonl(*records).decode().replace("\n", ",\n") + "]",
            json.dumps(records[:3]) + json.dumps([]) + json.dumps(records[3:]),
        ]:
            for name in ("chats.json", "chats.jsonl.txt", "chats"):
                with self.subTest(layout[:20], name=name):
                    self.assertEqual(self.make(tokenizer, layout.encode(), name=name).stored, clean)

    def test_a_fault_in_an_array_is_placed(self):
        tokenizer = self.sentencepiece()
        text = json.dumps([{"text": "a"}, {"text": 1}], indent=1)
        for content, message in [
            (text, 'line 5, item 2: "text" must be'),
            (text.replace(": 1", " 1"), "line 6: not JSON at column 10"),
            (text[: text.index("},") + 2], 'is cut off: .* no "]" after item 1'),
            (text[: text.index("1")], "line 6: not JSON at column 10"),
        ]:
            self.assert_refused(f"data.json.*{message}", tokenizer, content.encode(), name="data.json")

    def test_records_and_tables_are_not_learned_as_text_in_silence(self):
        tokenizer = self.sentencepiece()
        for name, text, cause in [
            ("chats.txt", '{"conversations": []}', "line 1: it needs"),
            ("chats.txt", "{'text': 'a'}", "not JSON at column 2"),
            ("chats.csv", "prompt,completion", "is a table"),
        ]:
            self.assert_refused(f"{cause}.*--as-text", tokenizer, text.encode(), name=name)
            file = self.make(tokenizer, text.encode(), "--as-text", name=name)
            self.assertEqual(file.documents(), [f"{{<s> {text}</s>}}"])
        for text, warning in [("[1] A {b}", "^$"), ('Chats\n\n{"text": "a"}', "line 3 looks like a record")]:
            with contextlib.redirect_stderr(io.StringIO()) as said:
                file = self.make(tokenizer, text.encode(), name="book.txt")
            self.assertEqual(file.documents(), [f"{{<s> {text}</s>}}"])
            self.assertRegex(said.getvalue(), warning)

    def test_bad_files(self):
        tokenizer = self.sentencepiece()
        good = jsonl({"text": "a"})
        Path("link").symlink_to("data.jsonl")
        for output in ("data.jsonl", "link"):
            self.assert_refused("is an input", tokenizer, good, output=output)
            self.assertEqual(self.read("data.jsonl"), good)
        self.assert_refused("not a regular file", tokenizer, good, output=tokenizer)
        self.assert_refused("cannot write missing/out", tokenizer, good, output="missing/out")
        self.assert_refused("no file missing", tokenizer, good, "missing")
        self.assert_refused("cannot read cut.jsonl.gz", tokenizer, gzip.compress(good)[:-9], name="cut.jsonl.gz")
        self.assert_refused("no documents", tokenizer, b"\n")
        self.assertFalse(Path("out").exists())

    def test_train_gpt_reads_the_file(self):
        file = self.make(self.sentencepiece(), jsonl(*[{"text": TEXT}, {"messages": messages("the", TEXT)}] * 10))
        train = f"train_gpt --device {REMAT} --model gpt2-tiny --data out --context 16 --steps 1"
        text = self.run_program(f"{train} --save weights")
        self.assertIn(f"{len(file.tokens)} tokens of 32 bits", text)
        self.assertNotIn("warning", text)
        # A new model guesses evenly among the file's 266 tokens, not among GPT-2's.
        self.assertAlmostEqual(float(re.search(r"loss ([\d.]+)", text)[1]), 5.6, delta=0.5)

        self.assertNotIn("warning", self.run_program(f"{train} --weights weights"))
        self.make(self.sentencepiece(pad_token="<pad>"), jsonl({"text": TEXT}))
        self.assertIn("vocabulary of 267, but the weights have 266", self.run_program(f"{train} --weights weights"))


if __name__ == "__main__":
    unittest.main()
