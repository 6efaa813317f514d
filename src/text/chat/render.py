"""Renders chat templates for the engine, with Jinja2 set up as transformers does.

The build copies this file into the engine, which runs it in whichever Python has Jinja2. Each line of input
is JSON, and gets one line in answer: {"error": text}, or else the following.

The first has templates, special_tokens, control_tokens, local_time and seconds, and gets {"using": text}.
Each later one has template (a name), messages, variables and continues, and gets {"pieces": [text, ...]}: the
prompt, cut before each control token that the request spelled and the template did not.
"""

import datetime
import json
import re
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

UNUSABLE = 127  # The engine then tries another Python.

try:
    import jinja2
    import jinja2.ext
    import jinja2.sandbox
    from jinja2 import nodes
except ImportError:
    sys.exit(UNUSABLE)

MOST_CHARACTERS = 16 << 20
MOST_MEMORY = 2 << 30
END_OF_MESSAGE = "7e1f0c5b_THE_FINAL_MESSAGE_ENDS_HERE"


class Refusal(Exception):
    """Its text is the whole message."""


class GenerationTag(jinja2.ext.Extension):
    """Marks the assistant's words for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Any) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class PlainNamespace(jinja2.utils.Namespace):
    """Python and Jinja call some attributes that begin with an underscore, so a template may set none."""

    def __init__(self, /, *sources: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*sources, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.sandbox.SecurityError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)


class DictMaker:
    """In place of the class, through which dict.update(x) could change what the sandbox protects."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *sources: Any, **values: Any) -> dict[Any, Any]:
        return dict(*sources, **values)


def raise_exception(message: object) -> NoReturn:
    raise Refusal(f"the chat template refuses these messages: {message}")


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def make_environment(local_time: int) -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    now = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=local_time)
    environment.globals.update(
        raise_exception=raise_exception,
        strftime_now=lambda format: now.strftime(format),
        namespace=PlainNamespace,
        dict=DictMaker(),
    )
    return environment


def sandbox_holds(environment: jinja2.Environment) -> bool:
    """Tries the hole that Jinja2 3.1.6 closed. Distributions mend it without changing the version."""
    try:
        return "str" not in environment.from_string("{{ ('{0.__class__}' | attr('format'))('') }}").render()
    except jinja2.TemplateError:
        return True


def loops_over_content(tree: nodes.Template) -> bool:
    """Whether a template takes a message's content as a list of parts."""

    def is_content(node: Any) -> bool:
        if isinstance(node, nodes.Filter):
            return is_content(node.node)
        if isinstance(node, nodes.Getitem):
            return node.arg.value == "content" if isinstance(node.arg, nodes.Const) else is_content(node.node)
        return getattr(node, "attr", None) == "content" or getattr(node, "name", None) == "content"

    return any(is_content(loop.iter) for loop in tree.find_all(nodes.For))


class Template:
    def __init__(self, environment: jinja2.Environment, source: str, special_tokens: dict[str, str]) -> None:
        try:
            self._takes_parts = loops_over_content(environment.parse(source))
            self._compiled = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise Refusal(f"the chat template is broken at its line {error.lineno}: {error}") from None
        self._special_tokens = special_tokens

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any], continues: bool) -> str:
        if not self._takes_parts:
            messages = [with_parts_joined(message) for message in messages]
        if continues:
            messages = [*messages[:-1], with_end_marked(messages[-1])]
        try:
            text = self._run(messages, variables)
        except (jinja2.UndefinedError, TypeError):
            # A message of tool calls has no content, and some templates cannot do without.
            if all("content" in message for message in messages):
                raise
            text = self._run([{**m, "content": m.get("content", "")} for m in messages], variables)
        return up_to_end_mark(text) if continues else text

    def _run(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        parts, length = [], 0
        for part in self._compiled.generate({**self._special_tokens, **variables, "messages": messages}):
            parts.append(part)
            length += len(part)
            if length > MOST_CHARACTERS:
                raise Refusal(f"the chat template was stopped at the limit of {MOST_CHARACTERS} characters")
        return "".join(parts)


def with_parts_joined(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("content"), list):
        return message
    return {**message, "content": "\n".join(part["text"] for part in message["content"])}


def with_end_marked(message: dict[str, Any]) -> dict[str, Any]:
    """The space after the mark shows whether the template trims the content."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": f"{content}{END_OF_MESSAGE} "}
    last = {**content[-1], "text": f"{content[-1]['text']}{END_OF_MESSAGE} "}
    return {**message, "content": [*content[:-1], last]}


def up_to_end_mark(text: str) -> str:
    before, mark, after = text.rpartition(END_OF_MESSAGE)
    if not mark:
        raise Refusal("continue_final_message is set, but the chat template leaves the final message out")
    return before if after.startswith(" ") else before.rstrip()


def with_texts_changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [with_texts_changed(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): with_texts_changed(item, change) for key, item in value.items()}
    return value


class ControlTokenGuard:
    """Finds the control tokens in a prompt that come from the request and not from the template.

    It renders a second time, with a stand-in for each of the request's characters that could begin one, such
    as "<". That also catches a token which the template joins from parts. The stand-ins are lone surrogates,
    which no request or template can hold.
    """

    def __init__(self, tokens: list[str]) -> None:
        self._tokens = set(tokens)
        self._lengths = sorted({len(token) for token in tokens})
        self._beginnings = {token[:length] for token in tokens for length in range(1, len(token))}
        self._stand_ins = {first: chr(0xDB00 + i) for i, first in enumerate(sorted({t[0] for t in tokens}))}
        self._firsts = re.compile("|".join(map(re.escape, self._stand_ins)) or "(?!)")
        # repr() and ASCII-only JSON write a surrogate as an escape.
        self._originals = {
            spelling: first
            for first, stand_in in self._stand_ins.items()
            for spelling in (stand_in, ascii(stand_in)[1:-1])
        }
        self._spellings = re.compile(f"({'|'.join(map(re.escape, self._originals)) or '(?!)'})")

    def pieces(self, render: Callable[[Any], str], request: Any) -> list[str]:
        text = render(request)
        marked = with_texts_changed(request, self._mark_all)
        if marked == request:
            return [text]
        try:
            pieces = self._cut(render(marked))
            if "".join(pieces) == text:
                return pieces
        except Exception:  # The template looks for text that has such a character, as the next case does too.
            pass
        marked = with_texts_changed(request, self._mark_spelled)
        return [text] if marked == request else self._cut(render(marked))

    def _begins_token(self, text: str, at: int) -> bool:
        return any(text[at : at + length] in self._tokens for length in self._lengths)

    def _mark_all(self, text: str) -> str:
        return self._firsts.sub(lambda found: self._stand_ins[found[0]], text)

    def _mark_spelled(self, text: str) -> str:
        """Marks only whole tokens, and the beginning of one at the text's end."""
        end = len(text.rstrip())

        def mark(found: re.Match[str]) -> str:
            at = found.start()
            unfinished = end - at < self._lengths[-1] and text[at:end] in self._beginnings
            return self._stand_ins[found[0]] if unfinished or self._begins_token(text, at) else found[0]

        return self._firsts.sub(mark, text)

    def _cut(self, marked: str) -> list[str]:
        parts = self._spellings.split(marked)  # Text, a stand-in, text, and so on.
        parts[1::2] = [self._originals[spelling] for spelling in parts[1::2]]
        text = "".join(parts)
        cuts, at = [0], 0
        for index, part in enumerate(parts):
            if index % 2 == 1 and self._begins_token(text, at):
                cuts.append(at)
            at += len(part)
        return [text[cut : cuts[i + 1] if i + 1 < len(cuts) else None] for i, cut in enumerate(cuts)]


class Renderer:
    def __init__(self, setup: dict[str, Any]) -> None:
        environment = make_environment(setup["local_time"])
        if not sandbox_holds(environment):
            sys.exit(UNUSABLE)
        self._templates = {
            name: Template(environment, source, setup["special_tokens"])
            for name, source in setup["templates"].items()
        }
        self._guard = ControlTokenGuard(setup["control_tokens"])

    def pieces(self, question: dict[str, Any]) -> list[str]:
        template = self._templates[question["template"]]
        return self._guard.pieces(
            lambda request: template.render(request[0], request[1], question["continues"]),
            [question["messages"], question["variables"]],
        )


def message_of(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"the chat template was stopped at the limit of {MOST_MEMORY >> 30} GiB of memory"
    text = str(error) if isinstance(error, Refusal) else f"the chat template failed: {error}"
    return text[:1000].encode(errors="replace").decode()


def serve() -> None:
    # A scheduler signals every process of a job. The engine decides when this one ends.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    allowed = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
    resource.setrlimit(resource.RLIMIT_AS, (min([MOST_MEMORY, *allowed]),) * 2)
    renderer, seconds = None, 0
    for line in sys.stdin.buffer:
        answer: dict[str, Any] = {}
        try:
            question = json.loads(line)
            seconds = seconds or question["seconds"]
            # This timer ends the process, which stops even a single long operation such as 9 ** 9 ** 9.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            if renderer is None:
                renderer = Renderer(question)
                answer["using"] = f"Jinja2 {jinja2.__version__} in {sys.executable}"
            else:
                answer["pieces"] = renderer.pieces(question)
        except Exception as error:
            answer = {"error": message_of(error)}
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(json.dumps(answer).encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
