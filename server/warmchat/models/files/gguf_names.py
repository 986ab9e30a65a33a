"""Picks one model among the GGUF files of a folder or repository, by their names."""

import re
from collections.abc import Collection

from warmchat.errors import StartupError
from warmchat.models.files import folder as files

PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# An image projector, an importance matrix, and the hidden files that macOS leaves on other file systems.
NOT_A_MODEL = re.compile(r"mmproj|^imatrix|\.imatrix\.gguf$|^\.", re.IGNORECASE)
QUANTISATION = re.compile(r"(?<![a-z0-9])([it]?q\d(_[a-z0-9]+)*|bf16|fp?16|fp?32|mxfp4)(?![a-z0-9])", re.IGNORECASE)
USUAL_TAG, HEAD_TAG = "Q4_K_M", "Q8_0"
PROJECTOR_TAGS = ("F16", "BF16", "Q8_0", "F32")  # the preferred first
# Words in a file's name that do not say which model it is: "UD" and "i1" name ways of quantising.
FILLERS = re.compile(r"(?<![a-z0-9])(mmproj|ggml|model|ud|i1)(?![a-z0-9])")


def part_names(name: str) -> list[str]:
    """Every file of the split set that this file belongs to, in order. A whole file is its own only part."""
    if not (match := PART.fullmatch(name)):
        return [name]
    stem, count, suffix = match["stem"], match["count"], match["suffix"]
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]


def has_only_gguf(names: Collection[str]) -> bool:
    """Whether these files hold a GGUF model and neither safetensors weights nor an adapter, which come first."""
    return not files.has_weights(names) and not files.is_lone_adapter(names) and bool(_models(names))


def find_parts(names: Collection[str], tag: str | None, *, default: str | None = None) -> list[str] | None:
    """The files of the model that `tag` names. With no tag, those of the only model, or else of the `default` tag.

    None unless exactly one model matches. Some of its files may not be among `names`.
    """
    models = _models(names)
    matches = _candidates(models, tag, default)
    return part_names(models[matches[0]]) if len(matches) == 1 else None


def choose_parts(source: str, names: Collection[str], tag: str | None, *, default: str | None = None) -> list[str]:
    """Like `find_parts`, but raises with the reason unless there is one model and all its files are there."""
    if parts := find_parts(names, tag, default=default):
        check_parts(source, parts, names)
        return parts
    models = _models(names)
    _check_not_draft_head(source, names, models, tag)
    if not models:
        raise StartupError(f"model {source!r} has no GGUF file" + (f", so leave out :{tag}" if tag else ""))
    if not (matches := _candidates(models, tag, default)):
        raise StartupError(f"model {source!r} has no GGUF file for {tag!r}: it has {_choices(models, models)}")
    raise StartupError(
        f"model {source!r} has several GGUF files: add :TAG to its name, with one of {_choices(matches, models)}"
    )


def _candidates(models: dict[str, str], tag: str | None, default: str | None) -> list[str]:
    if tag:
        return _matching(models, tag)
    return (default and _matching(models, default)) or list(models)


def _check_not_draft_head(source: str, names: Collection[str], models: dict[str, str], tag: str | None) -> None:
    heads = _by_stem([name for name in names if files.is_draft_head_name(name)])
    if tag and not _matching(models, tag) and (matches := _matching(heads, tag)):
        others = f", one of {_choices(models, models)}" if models else ""
        raise StartupError(f"model {source!r} has only {heads[matches[0]]!r} for {tag!r}, {files.DRAFT_HEAD}{others}")


def check_parts(source: str, parts: list[str], present: Collection[str]) -> None:
    if missing := [part for part in parts if part not in present]:
        raise StartupError(f"model {source!r} lacks {len(missing)} of its {len(parts)} parts, such as {missing[0]!r}")


def _models(names: Collection[str]) -> dict[str, str]:
    usable = [name for name in names if files.is_gguf_name(name) and not NOT_A_MODEL.search(name.rpartition("/")[2])]
    return _by_stem([name for name in usable if not files.is_draft_head_name(name)])


def _by_stem(names: Collection[str]) -> dict[str, str]:
    """One file of each model, by its name without the suffix. A whole file is preferred to its split copy."""
    split = {match["stem"]: name for name in sorted(names) if (match := PART.fullmatch(name))}
    whole = {name[: -len(".gguf")]: name for name in names if not PART.fullmatch(name)}
    return dict(sorted((split | whole).items()))


def _matching(models: dict[str, str], tag: str) -> list[str]:
    """A tag is a file's name, or whole words in it: F16 is not in BF16, and Q4_K is not in Q4_K_M."""
    tag = tag.lower()
    stem_of_tag = match["stem"] if (match := PART.fullmatch(tag)) else tag.removesuffix(".gguf")
    words = re.compile(rf"(?<![a-z0-9]){re.escape(stem_of_tag)}(?![a-z0-9_])")
    exact = [stem for stem in models if stem.lower() == stem_of_tag]
    return exact or [stem for stem in models if words.search(stem.lower())]


def draft_head_for(model: str, names: Collection[str]) -> str | None:
    """The `mtp-` file among `names` that is named after this model file, whatever their quantisations."""
    heads = []
    for name in filter(files.is_gguf_name, names):
        prefix, _, stem = name.rpartition("/")[2].lower().removesuffix(".gguf").partition("-")
        if prefix == "mtp" and model.lower().startswith(QUANTISATION.sub("", stem).rstrip("-_.")):
            heads.append(name)
    return min(heads, key=lambda name: (HEAD_TAG not in name.upper(), name), default=None)


def projectors_for(model: str, names: Collection[str]) -> list[str]:
    """The `mmproj` files among `names` that belong to this model file, the preferred first.

    One must have the model's name. If all the models among `names` are the same one, the start of that name will do,
    or none of it, as in `mmproj-F16.gguf`.
    """
    is_only_model = {_model_name(name) for name in _models(names).values()} <= {own := _model_name(model)}
    projectors = {
        name: _model_name(name)
        for name in names
        if files.is_gguf_name(name) and "mmproj" in (base := name.rpartition("/")[2].lower()) and base[0] != "."
    }
    named = [name for name, its in projectors.items() if its == own]
    found = named or [name for name, its in projectors.items() if is_only_model and own.startswith(its)]
    by_tag = _by_stem(found)
    preferred = [by_tag[stem] for tag in PROJECTOR_TAGS for stem in _matching(by_tag, tag)]
    return list(dict.fromkeys([*preferred, *sorted(found)]))


def is_quantisation(name: str) -> bool:
    """Whether a folder's name is only that of a quantisation, such as `Q8_0` or `UD-Q2_K_XL`."""
    return bool(QUANTISATION.search(name)) and not _model_name(f"{name}.gguf")


def _model_name(name: str) -> str:
    """The letters and digits of a file's name that every quantisation of its model shares."""
    (stem,) = _by_stem([name.rpartition("/")[2]])
    return re.sub("[^a-z0-9]", "", FILLERS.sub("", QUANTISATION.sub("", stem).lower()))


def tags_of(names: Collection[str]) -> list[str]:
    """One for each model among these files."""
    return _tags(models := _models(names), models)


def _choices(stems: Collection[str], models: dict[str, str]) -> str:
    return ", ".join(map(repr, _tags(stems, models)))


def _tags(stems: Collection[str], models: dict[str, str]) -> list[str]:
    """A tag for each model: its quantisation where that tells it from the others, or else its name."""
    tags = []
    for stem in stems:
        found = QUANTISATION.search(stem)
        tags.append(found[0] if found and _matching(models, found[0]) == [stem] else stem)
    return tags
