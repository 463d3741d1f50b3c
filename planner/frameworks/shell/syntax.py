"""Gives Bash's syntax tree, from tree-sitter, with the few places mended where its grammar and the shell disagree."""

import re
from collections.abc import Sequence
from itertools import accumulate

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_HIDDEN = re.compile(r"\$\{_arithmetic_((?:[0-9a-f]{2})+)\}")
_VARIABLE = re.compile(rb"\$([A-Za-z_]\w*|\d)")
_ARITHMETIC = re.compile(r"(?<!\\)\$(?=(\(\(.{0,400}))")


def parse(text: str) -> Node:
    # What a web page or a terminal leaves in text that was copied from it.
    text = re.sub(r"\x1b\[[\d;]*m", "", text).replace("\N{NO-BREAK SPACE}", " ") + "\n"
    # The grammar continues a line across an empty one or a comment.
    text = re.sub(r"\\(?=\n[ \t]*(\n|#|\Z))", "", text)
    parser, source = Parser(Language(tree_sitter_bash.language())), _hiding_arithmetic(text).encode()
    root = parser.parse(source).root_node
    dollars = {match.start(): _dollar_at(root, match.start()) for match in _VARIABLE.finditer(source)}
    if all(dollar.parent and dollar.parent.type == "simple_expansion" for dollar in filter(None, dollars.values())):
        return root
    # The grammar ends the word `$A/$B/c` at its second dollar sign, and reads `${A}/${B}/c` rightly.
    braced = _VARIABLE.sub(lambda match: b"${%b}" % match[1] if dollars[match.start()] else match[0], source)
    return parser.parse(braced).root_node


def _dollar_at(root: Node, offset: int) -> Node | None:
    """Return the dollar sign at an offset, unless it is quoted, escaped or in a comment."""
    node = root.descendant_for_byte_range(offset, offset + 1)
    return node if node and node.type == "$" else None


def _hiding_arithmetic(text: str) -> str:
    """Hide arithmetic from the grammar.

    The grammar takes `${X:-$((2 * 3))}` for a subshell, so each expression passes as a variable's name.
    """
    pieces, done = [], 0
    for match in _ARITHMETIC.finditer(text):
        depths = list(accumulate((character == "(") - (character == ")") for character in match[1]))
        if match.start() >= done and 0 in depths and (whole := match[1][: depths.index(0) + 1]).endswith("))"):
            pieces += [text[done : match.start()], f"${{_arithmetic_{(whole[2:-2] or '0').encode().hex()}}}"]
            done = match.end() + len(whole)
    return "".join([*pieces, text[done:]])


def hidden_arithmetic(node: Node) -> Node | None:
    """Return the expression that a variable stands for, as a quoted word."""
    if not (match := _HIDDEN.fullmatch(text_of(node).strip())):
        return None
    expression = bytes.fromhex(match[1]).decode(errors="replace").replace('"', "")
    return parse(f': "{expression}"').children[0].children[-1]


def adjoins(first: Node, second: Node) -> bool:
    """Say whether two siblings are one word, as they are across a continued line without spaces."""
    parent = second.parent or second
    gap = (parent.text or b"")[first.end_byte - parent.start_byte : second.start_byte - parent.start_byte]
    return gap in (b"", b"\\\n")


def statements_among(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.is_named and node.type != "comment"]


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def source_of(node: Node) -> str:
    """Return a node's text as it was written."""
    return _HIDDEN.sub(lambda match: f"$(({bytes.fromhex(match[1]).decode(errors='replace')}))", text_of(node))
