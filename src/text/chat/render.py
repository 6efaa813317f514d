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
    import jinja2.runtime
    import jinja2.sandbox
    from jinja2 import nodes
except ImportError:
    sys.exit(UNUSABLE)

MOST_CHARACTERS = 16 << 20
MOST_MEMORY = 2 << 30
END_OF_MESSAGE = "7e1f0c5b_THE_FINAL_MESSAGE_ENDS_HERE"
USUAL_ROLES = {"system", "user", "assistant", "tool"}

Messages = list[dict[str, Any]]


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


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Gives its base's answers, but sooner for the lookups that take half of a template's time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (str, PlainNamespace, jinja2.runtime.LoopContext):
            return not attr.startswith("_")
        return bool(super().is_safe_attribute(obj, attr, value))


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
    environment = Sandbox(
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

    def render(self, messages: Messages, variables: dict[str, Any], continues: bool) -> str:
        if not self._takes_parts:
            messages = [with_parts_joined(message) for message in messages]
        messages = self._with_known_roles(messages, variables)
        if continues:
            messages = [*messages[:-1], with_end_marked(messages[-1])]
        text = self._run_with_gaps_filled(messages, variables)
        if mangles_parts(messages, text):  # Some templates take parts only from the user.
            messages = [m if m["role"] == "user" else with_parts_joined(m) for m in messages]
            text = self._run_with_gaps_filled(messages, variables)
        return up_to_end_mark(text) if continues else text

    def _with_known_roles(self, messages: Messages, variables: dict[str, Any]) -> Messages:
        """Many templates pass over a role that they do not know, and the model would never see its text."""
        for role in dict.fromkeys(m["role"] for m in messages if m["role"] not in USUAL_ROLES):
            probe = [{**m, "content": END_OF_MESSAGE} if m["role"] == role else m for m in messages]
            try:
                if END_OF_MESSAGE in self._run_with_gaps_filled(probe, variables):
                    continue
            except Refusal:
                if role != "developer":
                    raise
            if role != "developer":
                raise Refusal(f"the chat template leaves out messages with the role {role!r}")
            messages = [{**m, "role": "system"} if m["role"] == role else m for m in messages]
        return messages

    def _run_with_gaps_filled(self, messages: Messages, variables: dict[str, Any]) -> str:
        """OpenAI allows tool calls without content and tools without a description. Not all templates do."""
        try:
            return self._run(messages, variables)
        except (jinja2.UndefinedError, TypeError):
            tools = variables["tools"] and [
                {**tool, "function": {"description": "", **tool["function"]}} for tool in variables["tools"]
            ]
            return self._run([{"content": "", **m} for m in messages], {**variables, "tools": tools})

    def _run(self, messages: Messages, variables: dict[str, Any]) -> str:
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


def mangles_parts(messages: Messages, text: str) -> bool:
    """Whether the prompt lacks a part of some message, or shows the list itself."""
    parts = [part for m in messages if isinstance(m.get("content"), list) for part in m["content"]]
    return any(part["text"].strip() not in text or repr(part) in text for part in parts)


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


def texts_in(value: Any) -> list[str]:
    texts, pending = [], [value]
    for item in pending:
        if isinstance(item, str):
            texts.append(item)
        elif isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list):
            pending += item
    return texts


class StandIns:
    """One for each character that can begin a control token. They are lone surrogates, which no request or
    template can hold."""

    def __init__(self, firsts: list[str], start: int) -> None:
        self.of = {first: chr(start + index) for index, first in enumerate(firsts)}
        # repr() and ASCII-only JSON write a surrogate as an escape, which a request can hold too.
        self.escapes = {ascii(stand_in)[1:-1]: first for first, stand_in in self.of.items()}
        self.originals = {**self.escapes, **{stand_in: first for first, stand_in in self.of.items()}}
        self.pattern = re.compile(f"({'|'.join(map(re.escape, self.originals))})")


class ControlTokenGuard:
    """Finds the control tokens in a prompt that come from the request and not from the template.

    It renders a second time, with a stand-in for each of the request's characters that could begin one, such
    as "<". That also catches a token which the template joins from parts.
    """

    def __init__(self, tokens: list[str]) -> None:
        self._tokens = set(tokens)
        self._lengths = sorted({len(token) for token in tokens})
        self._beginnings = {token[:length] for token in tokens for length in range(1, len(token))}
        firsts = sorted({token[0] for token in tokens})
        self._firsts = re.compile("|".join(map(re.escape, firsts)) or "(?!)")
        self._stand_ins = [StandIns(firsts, start) for start in range(0xD900, 0xDC00, 0x40)]

    def pieces(self, render: Callable[[Any], str], request: Any) -> list[str]:
        text = render(request)
        if not self._firsts.search("".join(texts_in(request))):
            return [text]
        stand_ins = self._stand_ins_absent_from(text + repr(request))

        def render_marked(marks: Callable[[str, int], bool]) -> list[str]:
            def mark(each: str) -> str:
                return self._firsts.sub(
                    lambda c: stand_ins.of[c[0]] if marks(each, c.start()) else c[0], each
                )

            return self._cut(render(with_texts_changed(request, mark)), stand_ins)

        try:
            all_marked = render_marked(lambda _text, _at: True)
        except Exception:  # The template looks for text that has such a character, as in the next case.
            return render_marked(self._spells_token)
        if "".join(all_marked) == text:
            return all_marked
        pieces = render_marked(self._spells_token)
        if self._count_tokens(pieces) > self._count_tokens(all_marked):
            raise Refusal("the chat template would make a control token of these messages' text")
        return pieces

    def _stand_ins_absent_from(self, text: str) -> StandIns:
        for stand_ins in self._stand_ins:
            if not any(escape in text for escape in stand_ins.escapes):
                return stand_ins
        raise Refusal("the messages spell too many escapes of surrogates to be told from control tokens")

    def _begins_token(self, text: str, at: int) -> bool:
        return any(text[at : at + length] in self._tokens for length in self._lengths)

    def _spells_token(self, text: str, at: int) -> bool:
        """A whole one, or the beginning of one at the text's end."""
        longest = self._lengths[-1]
        return self._begins_token(text, at) or text[at : at + 2 * longest].rstrip() in self._beginnings

    def _count_tokens(self, pieces: list[str]) -> int:
        """Those that the pieces leave to be control tokens."""
        text = "".join(pieces)
        return sum(self._begins_token(text, c.start()) for c in self._firsts.finditer(text)) - len(pieces) + 1

    def _cut(self, marked: str, stand_ins: StandIns) -> list[str]:
        parts = stand_ins.pattern.split(marked)  # Text, a stand-in, text, and so on.
        parts[1::2] = [stand_ins.originals[spelling] for spelling in parts[1::2]]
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
