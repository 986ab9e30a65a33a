"""The program that reads one PDF from its input, and prints its text or why it has none. `pdf.py` runs it.

It imports little, so that it starts quickly.
"""

import io
import json
import os
import re
import sys
import threading
import time
from contextlib import closing

import psutil
import pypdfium2 as pdfium
from pypdfium2 import raw

MAX_MEMORY = 1 << 30
WATCH_SECONDS = 0.02
SOFT_HYPHENS = "\x02\ufffe"  # PDFium's marks for a hyphen that it has taken for the end of a line
RIGHT_TO_LEFT = re.compile("[\u05d0-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")

SCAN = "it has no text: if it is a scan, run text recognition (OCR) on it first"
LOCKED = "it is locked: save a copy without the password, and send that"
DAMAGED = "it is damaged, or is not a PDF: save or download it again"


class Unreadable(Exception):
    pass


def _open(file: bytes) -> pdfium.PdfDocument:
    try:
        document = pdfium.PdfDocument(file)
    except pdfium.PdfiumError as error:
        is_locked = error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
        raise Unreadable(LOCKED if is_locked else DAMAGED) from None
    document.init_forms()
    return document


def _as_file(document: pdfium.PdfDocument, index: int) -> bytes:
    with closing(pdfium.PdfDocument.new()) as copy:
        copy.import_pages(document, [index])
        copy.save(file := io.BytesIO())
    return file.getvalue()


def _page_text(document: pdfium.PdfDocument, index: int) -> str:
    """Empty for a blank page. A form's values become a part of the page, which must then be loaded again."""
    if document.formenv:
        with closing(document[index]) as page:
            raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
    with closing(document[index]) as page:
        text: str = page.get_textpage().get_text_range()
    if RIGHT_TO_LEFT.search(text):
        from warmchat.documents.right_to_left import page_text

        return page_text(_as_file(document, index))
    return text.replace("\r\n", "\n").translate(dict.fromkeys(map(ord, SOFT_HYPHENS), "-")).strip()


def _has_image(document: pdfium.PdfDocument, index: int) -> bool:
    with closing(document[index]) as page:
        return any(True for _ in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))


def read(file: bytes, max_pages: int, max_characters: int) -> str:
    document = _open(file)
    if len(document) > max_pages:
        raise Unreadable(f"it has {len(document)} pages, and the limit is {max_pages} (--max-pdf-pages): split it")
    pages, characters = [], 0
    for index in range(len(document)):
        if text := _page_text(document, index):
            pages.append(text)
        elif _has_image(document, index):
            pages.append(f"[Page {index + 1} is an image, and was not read.]")
        if (characters := characters + len(text)) > max_characters:
            raise Unreadable(f"its text is over {max_characters} characters (--max-frame): split it")
    if not characters:
        raise Unreadable(SCAN)
    return "\n\n".join(pages)


def _finish(**result: str) -> None:
    print(json.dumps(result), flush=True)
    os._exit(0)


def _watch(seconds: float) -> None:
    """The time limit is the server's to enforce. It is kept here too, in case the server has been killed."""
    deadline, process = time.monotonic() + seconds, psutil.Process()
    while time.monotonic() < deadline:
        if process.memory_info().rss > MAX_MEMORY:
            _finish(problem=f"reading it takes over {MAX_MEMORY >> 20} MB of memory: split it, or send its text")
        time.sleep(WATCH_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_watch, args=[float(sys.argv[3])], daemon=True).start()
    try:
        _finish(text=read(sys.stdin.buffer.read(), int(sys.argv[1]), int(sys.argv[2])))
    except Unreadable as error:
        _finish(problem=str(error))
    except pdfium.PdfiumError:
        _finish(problem=DAMAGED)
