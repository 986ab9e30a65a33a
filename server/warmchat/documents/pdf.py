"""Reads a PDF in a process of its own, which can be stopped, and whose crash is not the server's."""

import json
import logging
import subprocess
import sys

from warmchat.documents.text import BadDocument
from warmchat.protocol.codecs import whole_characters
from warmchat.settings import Settings

log = logging.getLogger(__name__)

PROGRAM = ("-m", "warmchat.documents.pdf_process")


def is_pdf(file: bytes) -> bool:
    return file[:1024].removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"%PDF-")


def pdf_text(file: bytes, settings: Settings) -> str:
    """It blocks for up to `--pdf-timeout`. Raises `BadDocument`."""
    seconds = settings.pdf_timeout
    limits = settings.max_pdf_pages, settings.max_frame, seconds + 1
    command = [sys.executable, "-P", *PROGRAM, *map(str, limits)]
    try:
        result = json.loads(
            subprocess.run(command, input=file, capture_output=True, timeout=seconds, check=True).stdout
        )
    except subprocess.TimeoutExpired:
        raise BadDocument(f"reading it took over {seconds:g} s (--pdf-timeout): split it, or send its text") from None
    except subprocess.CalledProcessError as error:
        # Only an exception's name is logged, as its message may quote the file.
        cause = error.stderr.decode(errors="replace").strip().rpartition("\n")[2].partition(":")[0]
        log.warning("The PDF reader failed", extra={"status": error.returncode, "cause": cause})
        raise BadDocument("the PDF reader failed on it: print it to a new PDF, or send its text") from None
    if "problem" in result:
        raise BadDocument(result["problem"])
    return whole_characters(result["text"])
