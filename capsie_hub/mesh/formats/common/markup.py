"""XML as exporters write it: in any encoding, not always the declared one, and with padding at either end."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from charset_normalizer.utils import any_specified_encoding

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh import limits
from capsie_hub.store.text import decode_text


def parse(parser: expat.XMLParserType, content: bytes) -> None:
    """Feeds a whole file to a parser that was created for UTF-8."""
    # Expat itself reads no other encoding with several bytes to a character, such as Shift JIS.
    text = decode_text(content, declared=any_specified_encoding(content.lstrip().partition(b">")[0]))
    try:
        parser.Parse(text.strip("\0\x1a \t\n"), True)
    except expat.ExpatError as error:
        raise CapsIEError(f"it is truncated or is not well-formed XML ({error}). Copy or export it again.") from error


def read_tree(content: bytes) -> Element:
    """Tags are without their namespace, which differs between versions, and which slicers do not always declare."""
    count = content.count(b"<") - content.count(b"</")
    if count > limits.MAX_XML_ELEMENTS:
        limit = limits.MAX_XML_ELEMENTS
        raise CapsIEError(f"it has {count:,} XML elements, and the limit is {limit:,}. Export it as triangles.")
    builder = TreeBuilder()
    parser = expat.ParserCreate("utf-8")
    parser.buffer_text = True
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parse(parser, content)
    root = builder.close()
    for element in root.iter():
        element.tag = element.tag.rpartition(":")[2]
    return root
