"""Reads a PDF page that has Arabic or Hebrew text. PDFium gives some of their words backwards, and others not.

pdfminer is ten times slower, but gives every glyph with its place, from which the order of reading follows.
"""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

from bidi import get_display
from pdfminer.converter import PDFPageAggregator
from pdfminer.layout import LAParams, LTChar, LTContainer, LTItem, LTText, LTTextLine, LTTextLineHorizontal
from pdfminer.pdfinterp import PDFPageInterpreter, PDFResourceManager
from pdfminer.pdfpage import PDFPage

SHAPED = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]")  # ligatures, and the forms of a letter at each place in a word
RIGHT_TO_LEFT = ("R", "AL")
LAYOUT = LAParams(char_margin=200)  # so that a line is not split at a gap, or where its direction changes


def _glyphs(item: LTItem) -> Iterator[LTChar]:
    if isinstance(item, LTChar):
        yield item
    elif isinstance(item, LTContainer):
        for child in item:
            yield from _glyphs(child)


def _in_reading_order(line: LTTextLine) -> str:
    """A glyph that stands for several letters has them in reading order, so they are reversed twice."""
    spaced = LTTextLineHorizontal(LAYOUT.word_margin)
    spaced.extend(sorted(_glyphs(line), key=lambda glyph: glyph.x0))
    glyphs = [each.get_text() for each in spaced if isinstance(each, LTText)]
    drawn = "".join(
        each[::-1] if each and unicodedata.bidirectional(each[0]) in RIGHT_TO_LEFT else each for each in glyphs
    )
    kinds = Counter(map(unicodedata.bidirectional, drawn))
    text = get_display(drawn.strip(), base_dir="R" if kinds["R"] + kinds["AL"] > kinds["L"] else "L")
    return SHAPED.sub(lambda found: unicodedata.normalize("NFKC", found[0]), str(text))


def page_text(one_page: bytes) -> str:
    """Its lines stay in the order in which they are drawn, which keeps columns apart."""
    resources = PDFResourceManager()
    device = PDFPageAggregator(resources)
    PDFPageInterpreter(resources, device).process_page(next(PDFPage.get_pages(io.BytesIO(one_page))))
    page = device.get_result()
    glyphs = list(_glyphs(page))
    return "\n".join(filter(None, map(_in_reading_order, page.group_objects(LAYOUT, glyphs) if glyphs else ())))
