"""PDFs that are written by hand, and by pypdf and Pillow."""

import io

from PIL import Image
from pypdf import PdfReader, PdfWriter

HELVETICA = "<< /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >> >> >>"


def _assembled(objects):
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\nstartxref\n0\n%%EOF".encode("cp1252")


def _stream(content, entries=""):
    return f"<< /Length {len(content)} {entries} >>\nstream\n{content}\nendstream"


def _saved(writer):
    writer.write(file := io.BytesIO())
    return file.getvalue()


def _page(text, field=None):
    """`field` is the value that was typed into a form's field, below the text."""
    lines = " T* ".join(f"({line}) Tj" for line in text.splitlines())
    widget = "/Type /Annot /Subtype /Widget /F 4 /FT /Tx /T (a) /Rect [20 20 300 40] /AP << /N 6 0 R >>"
    return _assembled(
        [
            f"<< /Type /Catalog /Pages 2 0 R {'/AcroForm << /Fields [5 0 R] >>' if field else ''} >>",
            "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 200] /Contents 4 0 R /Resources {HELVETICA}"
            f" /Annots [{'5 0 R' if field else ''}] >>",
            _stream(f"BT /F 12 Tf 14 TL 20 150 Td {lines} ET"),
            f"<< {widget} /V ({field}) >>",
            _stream(f"BT /F 12 Tf 2 5 Td ({field}) Tj ET", f"/Subtype /Form /BBox [0 0 280 20] /Resources {HELVETICA}"),
        ]
    )


def scan():
    Image.new("RGB", (60, 60), "grey").save(file := io.BytesIO(), "PDF", creationDate=None, modDate=None)
    return file.getvalue()


def pdf(*pages, password=None):
    """Each page is its text, or a PDF. An empty password locks the file only against changes."""
    writer = PdfWriter()
    for page in pages:
        writer.append(PdfReader(io.BytesIO(page if isinstance(page, bytes) else _page(page))))
        writer.pages[-1].compress_content_streams()
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-256")
    return _saved(writer)


def filled_form(label, value):
    return _page(label, value)


def pdf_in_chinese(text):
    """One page, whose font is not embedded and names one of Adobe's character maps. It has no cross-reference table."""
    content = f"BT /F 12 Tf 20 100 Td <{text.encode('gbk').hex()}> Tj ET"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 200 200] /Contents 4 0 R /Resources << /Font << /F 5 0 R >> >> >>",
        f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        "<< /Type /Font /Subtype /Type0 /BaseFont /STSong-Light /Encoding /GBK-EUC-H /DescendantFonts [6 0 R] >>",
        "<< /Type /Font /Subtype /CIDFontType0 /BaseFont /STSong-Light /FontDescriptor 7 0 R"
        " /CIDSystemInfo << /Registry (Adobe) /Ordering (GB1) /Supplement 2 >> >>",
        "<< /Type /FontDescriptor /FontName /STSong-Light /Flags 6 >>",
    ]
    return _assembled(objects)
