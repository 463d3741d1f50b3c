"""Takes the keys of verl and TRL that have one meaning in a job, and answers the others with ours."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from realplan.planner.errors import InputError
from realplan.planner.io.documents import Document, with_overrides
from realplan.planner.io.overrides import key_of, value_at
from realplan.planner.io.section import Section
from realplan.planner.spec.algorithm import Algorithm
from realplan.planner.spec.job import Job
from realplan.planner.spec.models import Model
from realplan.planner.spec.other_trainers.names import EXPLAINED, NONE_AS_NUMBER, RENAMED, VALUES

# A key of one of these that stands in another is answered too.
_SECTIONS = ("algorithm", "batch", "sampling", "training", "data")
# Several sections have these, so the name does not say which is meant.
_AMBIGUOUS = ("name", "path")


def with_our_keys(document: Document, overrides: Iterable[str], origin: str) -> Document:
    """Return a job's keys with `beta` as `kl_coef`, and without the counts that mean none."""
    for key, numbers in NONE_AS_NUMBER.items():
        if type(value := value_at(document, key)) is int and value in numbers:
            document = with_overrides(document, [f"{key}=null"])
    algorithm = document.get("algorithm")
    if not isinstance(algorithm, Mapping) or "beta" not in algorithm or not _has_kl_coef(algorithm.get("name")):
        return document
    options = dict(algorithm)
    beta = options.pop("beta")
    latest = [key for key in map(key_of, overrides) if key in ("algorithm.beta", "algorithm.kl_coef")][-1:]
    if not latest and options.get("kl_coef", beta) != beta:
        raise InputError(f"{origin}: algorithm: beta is another name for kl_coef, and the two differ; keep one of them")
    if latest != ["algorithm.kl_coef"]:
        options["kl_coef"] = beta
    return document | {"algorithm": options}


def _has_kl_coef(name: Any) -> bool:
    try:
        return "kl_coef" in Algorithm.parse(name, "algorithm").model_dump()
    except InputError:
        return False


def answers_to(document: Mapping[str, Any]) -> list[str]:
    """Return a line for each key or value that a job lacks, and that verl, TRL or another of its sections has."""
    answers = {}
    for key in _unknown_keys((Job,), document, ""):
        names = key.split(".")
        if _is_misspelled(names):
            continue
        # A key with keys below it, such as `reward_kwargs`, is answered once.
        for end in range(len(names), 0, -1):
            if answer := _answer(names[:end], document):
                answers[".".join(names[:end])] = answer
                break
    lines = [f"unknown key '{key}'; {answer}" for key, answer in answers.items()]
    for key, ours in VALUES.items():
        if isinstance(value := value_at(document, key), str | int) and value in ours:
            lines.append(f"{key}: write {ours[value]} for {value}")
    return lines


def _is_misspelled(names: list[str]) -> bool:
    """Say whether a key is ours but for a slip in its section's name."""
    nearest = get_close_matches(names[0], _SECTIONS, n=1, cutoff=0.8)
    return len(names) == 2 and bool(nearest) and _home_of(names[1]) == f"{nearest[0]}.{names[1]}"


def _answer(names: list[str], document: Mapping[str, Any]) -> str | None:
    for start in range(len(names)):
        name = ".".join(names[start:])
        if name == "beta" and str(value_at(document, "algorithm.name")).lower() == "dpo":
            return "did you mean 'algorithm.beta'?"
        if name in EXPLAINED:
            return EXPLAINED[name]
        if (ours := RENAMED.get(name) or _home_of(name)) and ours != ".".join(names):
            return f"did you mean '{ours}'?"
    return None


def _home_of(name: str) -> str | None:
    homes = (section for section in _SECTIONS for kind in _kinds(Job, section) if name in kind.model_fields)
    return None if name in _AMBIGUOUS else next((f"{home}.{name}" for home in homes), None)


def _unknown_keys(kinds: Sequence[type[Section]], keys: Mapping[str, Any], prefix: str) -> Iterator[str]:
    """Yield the dotted keys that none of these kinds of section has, down to their single values."""
    if Model in kinds and keys.keys() & {"vocab_size", "text_config"}:
        return  # These are the keys of a config.json.
    for name, value in keys.items():
        owners = [kind for kind in kinds if name in kind.file_keys()]
        inner = [each for kind in owners if name in kind.model_fields for each in _kinds(kind, name)]
        if isinstance(value, Mapping) and value and (inner or not owners):
            yield from _unknown_keys(inner, value, f"{prefix}{name}.")
        elif not owners:
            yield f"{prefix}{name}"


def _kinds(section: type[Section], key: str) -> list[type[Section]]:
    """Return the kinds of section that a key can hold."""
    annotation = section.model_fields[key].annotation
    kinds = () if get_origin(annotation) is dict else (annotation, *get_args(annotation))
    return [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
