"""The API reference: the names in ccnn/__init__.pyi, then those of each module that it lists."""

import ast
import dataclasses
import html
import inspect
import json
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pages import render_front_matter

import ccnn

# Their constructors take undocumented types: users get instances from a `fit` function or `load`.
FACTORY_ONLY_CLASSES = {"LawNet", "CylindricalNet", "FittedLaw"}
MAX_SIGNATURE_WIDTH = 80  # characters that fit in a code block of a 1280-pixel window
# A Google-style section: its heading, and the indented or blank lines under it.
SECTION = re.compile(r"^([A-Z]\w+):\n((?: +.*\n|\n)+)", re.M)
ITEM_SECTIONS = ("Args", "Attributes", "Raises", "Warns")  # lists of `name: description`
MODULE_PREFIX = re.compile(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z_])")

Parameters = Mapping[str, inspect.Parameter]


def _read_written_annotations(value: Any) -> dict[str, str]:
    """Return the annotations of a function's or class's parameters as its source spells them."""
    if inspect.isclass(value) and not dataclasses.is_dataclass(value):
        value = value.__init__
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(value)))
    except (OSError, TypeError):  # generated or built-in, so it has no source
        return {}
    annotations: dict[str, str] = {}
    for node in ast.walk(tree):  # breadth-first, so nested functions come last
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation:
            name = node.arg if isinstance(node, ast.arg) else ast.unparse(node.target)
            annotations.setdefault(name, ast.unparse(node.annotation))
    return annotations


def _get_signature(value: Any) -> inspect.Signature:
    """Return the signature of `value`, without `self` and private parameters."""
    try:
        signature = inspect.signature(value)
    except ValueError:  # an exception class with the built-in constructor
        return inspect.Signature()
    written = _read_written_annotations(value)
    # An alias of `Any`, such as `Array`, is informative only by its name.
    parameters = [
        p.replace(annotation=written.get(name, p.annotation)) if "Any" in str(p.annotation) else p
        for name, p in signature.parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return signature.replace(parameters=parameters)


def _format_type(annotation: Any) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return MODULE_PREFIX.sub("", re.sub(r"ForwardRef\('(.*?)'\)", r"\1", text))


def _format_signature(name: str, value: Any) -> str:
    """Return a call with its defaults. A default that is a function or object appears by name."""
    parameters = [p.replace(annotation=p.empty) for p in _get_signature(value).parameters.values()]
    arguments = str(inspect.Signature(parameters))[1:-1]
    arguments = re.sub(r"<function (\S+) at 0x\w+>", r"\1", arguments)
    arguments = re.sub(r"<(?:\w+\.)*(\w+) object at 0x\w+>", r"\1()", arguments)
    if len(call := f"{name}({arguments})") <= MAX_SIGNATURE_WIDTH:
        return call
    lines = textwrap.wrap(arguments, MAX_SIGNATURE_WIDTH - 4, break_long_words=False)
    return "\n".join([f"{name}(", *(f"    {line}" for line in lines), ")"])


def _parse_items(text: str) -> dict[str, str]:
    """Return the descriptions in a section by name. Indented lines continue a description."""
    items = (" ".join(item.split()).partition(":") for item in re.split(r"\n(?=\S)", text))
    descriptions: dict[str, str] = {}
    for names, _, description in items:
        descriptions[names] = descriptions.get(names, "") + description
    return descriptions


def _render_items(items: Mapping[str, str], parameters: Parameters) -> Iterator[str]:
    """Yield a list item for each description, with the types of the parameters that it names."""
    for names, description in items.items():
        labels = []
        for name in names.split(", "):
            parameter = parameters.get(name.lstrip("*"))
            is_typed = parameter and parameter.annotation is not parameter.empty
            suffix = f" (`{_format_type(parameter.annotation)}`)" if is_typed else ""
            labels.append(f"**`{name}`**{suffix}")
        yield f"- {', '.join(labels)}{':' if description else ''}{description}"


def render_docstring(docstring: str, signature: inspect.Signature | None) -> str:
    """Return a Google-style docstring as Markdown, with the types in `signature`.

    With `signature=None`, the Args section is omitted.
    """
    docstring = inspect.cleandoc(docstring) + "\n"
    sections = {name: textwrap.dedent(text).strip() for name, text in SECTION.findall(docstring)}
    parameters = signature.parameters if signature else {}
    if signature is None:
        sections.pop("Args", None)
    elif parameters:
        sections = {"Args": "\n".join(parameters)} | sections
    blocks = [SECTION.sub("", docstring)]
    for heading, text in sections.items():
        if heading in ITEM_SECTIONS:
            text = "\n".join(_render_items(_parse_items(text), parameters))
        elif heading.startswith("Example"):
            text = f"```python\n{text}\n```"
        is_typed = signature and signature.return_annotation is not signature.empty
        if heading in ("Returns", "Yields") and is_typed:
            text = f"`{_format_type(signature.return_annotation)}`: {text}"
        blocks.append(f"{heading}\n\n:   {textwrap.indent(text, '    ').lstrip()}\n")
    return "\n".join(blocks)


def _list_members(cls: type, public_classes: Collection[type]) -> dict[str, Any]:
    """Return the public methods and properties of `cls` and of its private bases, by name."""
    members: dict[str, Any] = {}
    for base in cls.__mro__:
        if (base is not cls and base in public_classes) or not base.__module__.startswith("ccnn."):
            break
        for name, member in vars(base).items():
            is_documented_kind = inspect.isfunction(member) or isinstance(
                member, classmethod | property
            )
            if is_documented_kind and (name == "__call__" or not name.startswith("_")):
                members.setdefault("__call__" if name == "forward" else name, getattr(cls, name))
    return members


def _get_member_docstring(name: str, member: Any) -> str:
    """Return a member's docstring, or the one it inherits, except torch's for `forward`."""
    return (member.__doc__ if name == "__call__" else inspect.getdoc(member)) or ""


def _render_member(class_name: str, name: str, member: Any) -> str:
    is_property = isinstance(member, property)
    signature = _get_signature(member.fget if is_property else member)
    if is_property:
        label = f"{name}: {_format_type(signature.return_annotation)}"
    else:
        label = _format_signature(name, member)
    text = render_docstring(_get_member_docstring(name, member), signature)
    return f'::: {{.member id="{class_name}.{name}"}}\n```python\n{label}\n```\n\n{text}\n:::\n'


def _render_entry(
    name: str, value: Any, page_names: Collection[str], class_names: dict[type, str]
) -> Iterator[str]:
    yield f"### {name} {{#{name}}}\n"
    if not callable(value):
        yield f"`{value!r}`\n"
        return
    has_signature = name.rpartition(".")[2] not in FACTORY_ONLY_CLASSES
    if has_signature:
        yield f"```python\n{_format_signature(f'ccnn.{name}', value)}\n```\n"
    yield render_docstring(value.__doc__ or "", _get_signature(value) if has_signature else None)
    links = []
    if inspect.isclass(value):
        for member_name, member in _list_members(value, class_names).items():
            yield _render_member(name, member_name, member)
        bases = [class_names[base] for base in value.__mro__[1:] if base in class_names]
        links += [f"Extends [{base}](#{base})." for base in bases[:1]]
    if (page_name := value.__module__.removeprefix("ccnn.").replace(".", "/")) in page_names:
        links.append(f"[Explanation, examples and source]({page_name}.qmd)")
    yield " ".join(links) + "\n"


def _list_public_names(module: Any) -> dict[str, Any]:
    """Return a module's public values by qualified name, except those that `ccnn` exports."""
    prefix = module.__name__.removeprefix("ccnn.")
    values = {name: getattr(module, name) for name in module.__all__}
    return {f"{prefix}.{n}": v for n, v in values.items() if getattr(ccnn, n, None) is not v}


def list_entries() -> tuple[dict[str, dict[str, Any]], dict[type, str]]:
    """Return the public values by heading and name, and the name of each public class."""
    stub = Path(ccnn.__file__).with_suffix(".pyi").read_text("utf-8")
    groups: dict[str, dict[str, Any]] = {}
    for heading, block in re.findall(r"^# (.*)\n((?:from .*\n)+)", stub, re.M):
        for name in re.findall(r" as (\w+)$", block, re.M):
            if inspect.ismodule(value := getattr(ccnn, name)):
                groups[f"ccnn.{name}"] = _list_public_names(value)
            else:
                groups.setdefault(heading, {})[name] = value
    groups = dict(sorted(groups.items(), key=lambda group: group[0].startswith("ccnn.")))
    entries = (entry for group in groups.values() for entry in group.items())
    return groups, {value: name for name, value in entries if inspect.isclass(value)}


def render_reference(page_names: Collection[str]) -> str:
    """Return the reference page. An entry links to its notebook if that is in `page_names`."""
    groups, class_names = list_entries()
    blocks = [
        render_front_matter("API reference", "Every public name, with its arguments and shapes."),
        "The type `Array` is a tensor, a NumPy array, a pandas object, a list or a number.\n",
    ]
    for heading, entries in groups.items():
        blocks += [f"## {heading}\n", " · ".join(f"[`{name}`](#{name})" for name in entries) + "\n"]
        for name, value in entries.items():
            blocks += _render_entry(name, value, page_names, class_names)
    return "\n".join(blocks)


def _make_search_record(name: str, title: str, docstring: str) -> dict[str, str]:
    href = f"reference.html#{name}"
    text = html.escape(" ".join(docstring.replace("`", "").split()))
    section = f"ccnn.{name}"
    return {"objectID": href, "href": href, "title": title, "section": section, "text": text}


def update_search_index(path: Path) -> None:
    """Replace the reference's records in Quarto's `search.json` with one for each name.

    Quarto indexes only second-level sections. It ranks exact titles first, ignoring case, and
    breaks ties by position: functions come first, so that `witness` precedes `Witness`.
    """
    groups, class_names = list_entries()
    records = []
    entries = (entry for group in groups.values() for entry in group.items())
    for name, value in sorted(entries, key=lambda entry: inspect.isclass(entry[1])):
        title = name.rpartition(".")[2]
        docstring = (value.__doc__ or "") if callable(value) else repr(value)
        records.append(_make_search_record(name, title, docstring))
        for key, member in (
            _list_members(value, class_names).items() if inspect.isclass(value) else ()
        ):
            docstring = _get_member_docstring(key, member)
            records.append(_make_search_record(f"{name}.{key}", f"{title}.{key}", docstring))
    page_records = json.loads(path.read_text("utf-8"))
    records += [record for record in page_records if not record["href"].startswith("reference.")]
    path.write_text(json.dumps(records), "utf-8")
