"""Parsing and serialisation of JSON, XML and text. Errors name the file and the position."""

import io
import json
import re
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from gramsld_ray.data.messages import truncate_text
from gramsld_ray.errors import GramsldError

MAX_XML_DEPTH = 100

_NOT_XML = re.compile("[\0-\b\v\f\x0e-\x1f\ufffe\uffff]")


def parse_text(content: bytes, source_name: str) -> str:
    """Decode UTF-8 or UTF-16, as `json.loads` does."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise _make_encoding_error(error, source_name) from None


def parse_json(content: bytes | str, source_name: str) -> Any:
    try:
        return json.loads(content)
    except UnicodeDecodeError as error:
        raise _make_encoding_error(error, source_name) from None
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}, column {error.colno}: {error.msg}" if content else "it is empty"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError:
        cause = "a number has too many digits"
    raise GramsldError(f"{source_name} is not valid JSON ({cause}).")


def parse_json_lines(text: str, source_name: str) -> dict[str, Any]:
    """Each line's value, under its position."""
    lines = {f"{source_name}, line {number}": line for number, line in enumerate(io.StringIO(text, newline=None), 1)}
    return {position: parse_json(line, position) for position, line in lines.items() if line.strip()}


def _make_encoding_error(error: UnicodeDecodeError, source_name: str) -> GramsldError:
    line_number = error.object.count(b"\n", 0, error.start) + 1
    return GramsldError(f"{source_name}: line {line_number} is not UTF-8; save the file as UTF-8.")


def parse_xml(content: bytes, source_name: str) -> Element:
    """Return the root element of `content`. Tags and attribute names are lower-cased, without namespaces."""
    depth = 0
    try:
        for event, element in iterparse(io.BytesIO(content), events=("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_XML_DEPTH:
                raise GramsldError(f"{source_name} is nested more than {MAX_XML_DEPTH} deep.")
            if event == "end":
                element.tag = element.tag.rpartition("}")[2].lower()
                element.attrib = {key.lower(): value for key, value in element.attrib.items()}
    except DefusedXmlException:
        raise GramsldError(
            f"{source_name} declares XML entities, which are not expanded; remove its DOCTYPE."
        ) from None
    except ElementTree.ParseError as error:
        hint = "; it must be UTF-8, with & written as &amp;" if "invalid token" in str(error) else ""
        raise GramsldError(f"{source_name} is not valid XML ({error if content else 'it is empty'}{hint}).") from None
    except (ValueError, LookupError) as error:
        raise GramsldError(f"{source_name}: {error}; save the file as UTF-8.") from None
    return element


def get_child_texts(element: Element | None) -> dict[str, str]:
    """Return the non-blank text of each child of `element`, by tag."""
    return {child.tag: text for child in (() if element is None else element) if (text := (child.text or "").strip())}


def add_children(parent: Element, **texts: object) -> Element:
    for tag, text in texts.items():
        ElementTree.SubElement(parent, tag).text = str(text)
    return parent


def serialise_xml(element: Element, level: int = 0) -> bytes:
    ElementTree.indent(element, level=level)
    text = ElementTree.tostring(element, encoding="unicode")
    if match := _NOT_XML.search(text):
        context = truncate_text(text[max(match.start() - 20, 0) : match.end() + 20])
        raise GramsldError(f"XML cannot hold the control character in {context}; rename that file or class.")
    return f"{'  ' * level}{text}\n".encode()


def format_decimal(value: float, digits: int) -> str:
    """Format `value` with at most `digits` decimals, no exponent and no trailing point, as many readers require."""
    return f"{value:.{digits}f}".rstrip("0").rstrip(".")
