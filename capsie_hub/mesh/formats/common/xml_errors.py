"""What went wrong in an XML file."""

from xml.etree.ElementTree import ParseError
from xml.parsers import expat

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.parts import truncated

EARLY_ENDS = (
    expat.errors.XML_ERROR_NO_ELEMENTS,
    expat.errors.XML_ERROR_UNCLOSED_TOKEN,
    expat.errors.XML_ERROR_PARTIAL_CHAR,
    expat.errors.XML_ERROR_UNCLOSED_CDATA_SECTION,
)


def explain(error: ParseError | expat.ExpatError) -> CapsIEError:
    if expat.errors.messages[error.code] in EARLY_ENDS:
        return truncated()
    return CapsIEError(f"it is not well-formed XML ({error}). Export it again.")
