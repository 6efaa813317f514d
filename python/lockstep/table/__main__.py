"""python -m lockstep.table"""

import argparse
import signal
import sys
from pathlib import Path

from lockstep._command import VLLM_LAYOUT
from lockstep._errors import LockstepError
from lockstep._progress import wants_bar
from lockstep.table._job import TableJob

EPILOG = """Other flags, such as --max-tokens, --temperature and --summary, go to the engine:
see lockstep generate --help.

Example:
  python -m lockstep.table --model M --input reviews.csv --output labelled.parquet \\
    --template 'Is this review positive? {{ review }}' --json-schema label.json --resume

Exit status:
  0 done
  1 failed
  2 wrong usage
  3 done, but some rows have an error
  4 stopped by a signal"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m lockstep.table",
        description="Answer a prompt for each row of a table, and write the rows with their answers.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model", metavar="M", required=True, help="a checkpoint folder or a hub name")
    add(
        "--input",
        "-i",
        metavar="FILE",
        required=True,
        help=".csv, .tsv, .parquet or .jsonl; text may be .gz or .zst",
    )
    add("--output", "-o", metavar="FILE", required=True, help=".csv, .tsv, .parquet or .jsonl")
    template = parser.add_mutually_exclusive_group(required=True).add_argument
    template("--template", metavar="TEXT", help="the prompt, in Jinja, with a column as {{ name }}")
    template("--template-file", metavar="FILE", type=Path, help="the same, from a file")
    add("--system", metavar="TEXT", help="a system message (default: none)")
    add("--json-schema", metavar="FILE", help="answers must fit it, and each of its fields becomes a column")
    add(
        "--prefix",
        metavar="TEXT",
        default="",
        help="put before the names of the new columns (default: nothing)",
    )
    add("--delimiter", metavar="C", help="of the input (default: a comma, or tab for .tsv)")
    add("--encoding", metavar="NAME", help="of the input (default: utf-8)")
    add("--quoting", choices=["csv", "none"], help="none reads quotes in the input as text (default: csv)")
    add("--resume", action="store_true", help="finish a job that was cut short, or else start it")
    add("--retry-errors", action="store_true", help="resume, and run the rows that the engine refused again")
    add("--overwrite", action="store_true", help="start again, and replace the output")
    add("--dry-run", action="store_true", help="report bad rows and token counts, and load no weights")
    add("--progress", choices=["bar", "lines", "none"], help="default: a bar on a terminal, else lines")
    for ours, theirs in VLLM_LAYOUT.items():
        add(
            f"--{ours}",
            f"--{theirs.replace('_', '-')}",
            f"-{ours}",
            metavar="N",
            type=int,
            default=1,
            help="as for lockstep generate; the ranks are started for you (default 1)",
        )
    add("--n", type=int, help=argparse.SUPPRESS)
    add("--shard", help=argparse.SUPPRESS)
    return parser


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise LockstepError(f"cannot read the template {path}, which must be UTF-8 text: {error}") from None


def _say(message: str) -> None:
    """Cells and names reach messages, and must not act on the terminal."""
    print(
        "lockstep: " + "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message),
        file=sys.stderr,
    )


def main() -> int:
    parsed, flags = _parser().parse_known_args()
    arguments = vars(parsed)
    options = {name: arguments.pop(name) for name in [*VLLM_LAYOUT, "n", "shard"]}
    style = arguments.pop("progress")
    has_bar = wants_bar(None if style is None else style == "bar")
    if not has_bar and not parsed.dry_run:
        options["progress"] = style
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if path := arguments.pop("template_file"):
            arguments["template"] = _read_template(path)
        job = TableJob(**arguments, progress=has_bar, verbose=True, options=options, flags=flags)
        job.run()
    except (LockstepError, OSError) as error:
        _say(f"error: {error}")
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        _say("stopped; run again with --resume to finish")
        return 4
    for note in job.notes():
        _say(f"warning: {note}")
    if not job.dry_run:
        _say(f"wrote {job.output}")
    return 3 if job.answers.errors or job.engine_status == 3 else 0


if __name__ == "__main__":
    sys.exit(main())
