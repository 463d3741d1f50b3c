"""Reads one framework's config from a script, a YAML file or a command line."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.base import PROGRAM, Dialect
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.reading.command_line import settings_of, written_in
from realplan.planner.frameworks.reading.config_files import YAML_SUFFIXES, checkout_settings, file_settings, named_file
from realplan.planner.frameworks.reading.unsupported import OPENRLHF_WITHOUT_RAY, refuse_unsupported
from realplan.planner.frameworks.shell.script import Command, Script, read_script
from realplan.planner.frameworks.shell.values import readable
from realplan.planner.io.documents import read_document
from realplan.planner.spec.plan_file import kind_of_file

# Programs that take a framework's keys, and do not train by PPO or GRPO.
_OTHER_PROGRAM = re.compile(
    r"openrlhf[./]cli[./]|^[^=]*\btrain_(sft|dpo|rm)\.py$|sft_trainer|main_generation|main_eval"
)
_SCRIPT = re.compile(r"""(?<![^ ='";])[^ ='";]+\.(?:sh|slurm|sbatch)\b""")
_SETTING = re.compile(r"--[A-Za-z]|\+{0,2}\w+(\.\w+)+=")
_NOT_LAUNCHERS = ("pkill", "pgrep", "grep", "cp", "cat", "kill")


def load_config(
    path: Path | None,
    words: Sequence[str],
    only: Dialect | None,
    variables: Mapping[str, str],
    notes: Notes,
    arguments: Sequence[str] = (),
) -> tuple[Dialect, Config]:
    """Find the framework and its config, as its newest version reads it.

    `words` are a launch command, or else settings that are added to those of the file. `arguments` are a script's.
    """
    origin = str(path or "the command")
    base: Settings = {}
    added: Sequence[str] = ()
    if path and path.suffix.lower() not in YAML_SUFFIXES:
        script, added = _script(path, words, variables, arguments, notes), words
    elif arguments:
        raise InputError(f"{origin}: is no script, so it takes no --arg; settings go after --")
    else:
        base = _yaml_settings(path, notes) if path else {}
        command = _split(words[0]) if len(words) == 1 and not path else words
        script = Script([Command(tuple(command), str(Path.cwd()))])

    dialects = [only] if only else list(DIALECTS.values())
    launches = _launches(script, (), base, dialects)
    if not launches:
        lines = [*(" ".join(command.words) for command in script.commands), *map(str, base.values())]
        refuse_unsupported(origin, lines, [*base, *_keys_in(script)])
    # The added settings come last, since they would make any command look like a launch, even a `tee` after it.
    by_file = [] if launches else _launches_by_file(script, (), dialects)
    launches = launches or by_file or _launches(script, added, base, dialects)
    if not launches:
        launches = by_file = _launches_by_file(script, added, dialects)
    if not launches and only and (base or not path):
        launches = [(only, script.commands[0])]
    if not launches:
        # A command may be put together in a way that is not followed, such as by `read`.
        refuse_unsupported(origin, script.lines)
        raise _no_launch(origin, script, only)
    dialect, launch = launches[-1]
    _check_continuation(origin, script, dialect, launch, notes)
    if len(launches) > 1:
        notes.assume(f"Of the {len(launches)} launches in {origin}, the last is checked.")
    written = written_in(dialect, [*launch.words, *added], notes)
    in_files = named_file(base | {each.key: each.value for each in written}, launch, origin, notes) | base
    config = dialect.config(origin, in_files, {**variables, **dict(launch.environment)}, written)
    if PROGRAM not in config.given:
        _refuse_wrapper(origin, launch)
    if dialect.name == "verl" and not _has_signature(dialect, config.given):
        refuse_unsupported(origin, [" ".join(launch.words)], config.given)
    if by_file and not _has_signature(dialect, config.given):
        refuse_unsupported(origin, keys=in_files)
        if not only:
            raise _no_launch(origin, script, only)
    return dialect, replace(config, checkout=checkout_settings(dialect, config, launch, notes))


def _check_continuation(origin: str, script: Script, dialect: Dialect, launch: Command, notes: Notes) -> None:
    """Find a launch that a missing backslash has cut in two. The shell takes the rest for a command of its own."""
    index = script.commands.index(launch)
    earlier, following = script.commands[:index], script.commands[index + 1 : index + 2]
    if _opens_with_setting(launch) and any(PROGRAM in settings_of(dialect, each.words, Notes()) for each in earlier):
        raise InputError(f"{origin}: {_describe_cut(earlier[-1], launch)}")
    if following and _opens_with_setting(following[0]):
        notes.assume(f"Some settings are left out: {_describe_cut(launch, following[0])}.")


def _describe_cut(first: Command, rest: Command) -> str:
    end, start = readable(" ".join(first.words[-2:])), readable(rest.words[0])
    return f"a backslash is missing after '{end[-80:]}', so the shell would run {start:.60} as a command"


def _opens_with_setting(command: Command) -> bool:
    return bool(command.words and _SETTING.match(command.words[0]))


def _refuse_wrapper(origin: str, launch: Command) -> None:
    """Refuse settings that are handed to a script which was not read, since they are only a part of the config."""
    for word in takewhile(lambda word: word != "-m" and not word.endswith(".py"), launch.words):
        if _SCRIPT.fullmatch(word):
            raise InputError(
                f"{origin}: hands its settings to {readable(word)}, which was not read; "
                "check that script, and give it each of them with --arg"
            )


def _script(
    path: Path, settings: Sequence[str], variables: Mapping[str, str], arguments: Sequence[str], notes: Notes
) -> Script:
    script = read_script(path, variables, arguments)
    notes.files += script.files
    for doubt in script.doubts:
        notes.assume(doubt)
    if arguments and not script.reads_arguments:
        notes.assume(f"{path} reads no arguments, so --arg changes nothing. Settings go after --.")
    if script.reads_arguments and settings and not re.match(r"[-~]|.*=", settings[0]):
        raise InputError(
            f"{path}: '{settings[0]:.60}' is not a setting; give each of the script's arguments with --arg"
        )
    return script


def _yaml_settings(path: Path, notes: Notes) -> Settings:
    if "actor_rollout_ref" not in read_document(path) and (kind := kind_of_file(path)):
        reader = "show" if kind == "plan" else "search"
        raise InputError(f"{path}: is realplan's own {kind}; 'realplan {reader}' reads it")
    return file_settings(path, notes)


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\\n", " "))
    except ValueError as error:
        raise InputError(f"the command: cannot be split into words ({error})") from None


def _launches(
    script: Script, added: Sequence[str], base: Settings, dialects: Sequence[Dialect]
) -> list[tuple[Dialect, Command]]:
    """Return the commands that launch a framework, by a key or a program that only it has."""
    return [(d, each) for each in script.commands for d in dialects if _is_launch(d, [*each.words, *added], base)]


def _launches_by_file(
    script: Script, added: Sequence[str], dialects: Sequence[Dialect]
) -> list[tuple[Dialect, Command]]:
    """Return the commands that have a `--config` file. AReaL's have no other sign, but many programs have that one."""
    return [
        (dialect, command)
        for command in script.commands
        for dialect in dialects
        if dialect.name == "areal"
        and str(settings_of(dialect, [*command.words, *added], Notes()).get("config")).endswith(YAML_SUFFIXES)
    ]


def _is_launch(dialect: Dialect, words: Sequence[str], base: Settings) -> bool:
    if words and Path(words[0]).name in _NOT_LAUNCHERS:
        return False
    settings = base | settings_of(dialect, words, Notes())
    has_program = bool(re.fullmatch(dialect.program, str(settings.get(PROGRAM)))) and dialect.name != "slime"
    if dialect.name == "openrlhf":
        if has_program:
            return True
        if re.search(OPENRLHF_WITHOUT_RAY.command, " ".join([*words, *map(str, base.values())])):
            return False
    return (has_program or _has_signature(dialect, settings)) and not any(map(_OTHER_PROGRAM.search, words))


def _has_signature(dialect: Dialect, settings: Settings) -> bool:
    return any(re.fullmatch(dialect.signature, key) for key in settings)


def _keys_in(script: Script) -> Iterator[str]:
    for command in script.commands:
        yield from (word.lstrip("+-").partition("=")[0] for word in command.words if re.match(r"--|.*=", word))


def _no_launch(origin: str, script: Script, only: Dialect | None) -> InputError:
    known = only.title if only else ", ".join(dialect.title for dialect in DIALECTS.values())
    cause = "give the script that launches it" if only else "if it is one of them, name it with --framework"
    argument = "--arg VALUE gives the script an argument, and " * script.reads_arguments
    inputs = f"{argument}--env NAME=VALUE sets a variable"
    unread = _SCRIPT.findall(" ".join(word for command in script.commands for word in command.words))
    if script.stop:
        cause = f"{script.stop}; {inputs}"
    elif unread:
        cause = f"it starts {readable(unread[-1])}, which was not read; check that script"
    elif any(_is_launch(each, line.split(), {}) for line in script.lines for each in DIALECTS.values()):
        cause = f"no branch that is taken reaches it; {inputs}"
    elif script.files and not any(map(str.strip, script.lines)):
        cause = "the script is empty"
    return InputError(f"{origin}: no PPO or GRPO launch of {known} was found; {cause}")
