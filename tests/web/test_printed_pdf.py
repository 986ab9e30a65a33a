"""PDFs that Chromium has printed, as the server reads them."""

import asyncio

import pytest

from warmchat.documents.pdf import pdf_text
from warmchat.settings import Settings

ARABIC = "مرحبا بالعالم هذا اختبار رقم 42 لا شيء سوى كلمة PDF هنا."
PAGES = {
    "a table": (
        "<h1>Tromsø</h1><table><tr><td>Flight<td>SK 4412<tr><td>Cost<td>€1,250",
        ["Tromsø", "Flight SK 4412", "Cost €1,250"],
    ),
    "columns": (
        "<div dir=rtl style='columns: 2; orphans: 1; widows: 1'>אחת<br>שתיים<br>שלוש<br>ארבע",
        ["אחת", "שתיים", "שלוש", "ארבע"],
    ),
    "both directions": (
        f"<p dir=rtl>{ARABIC}<p dir=rtl>שלום עולם גדול<p>The office fits fifty.",
        [ARABIC, "שלום עולם גדול", "The office fits fifty."],
    ),
}


@pytest.mark.parametrize("name", PAGES)
async def test_its_lines_come_in_the_order_of_reading(context, name):
    page, (html, lines) = await context.new_page(), PAGES[name]
    await page.set_content(html)
    assert (await asyncio.to_thread(pdf_text, await page.pdf(), Settings())).splitlines() == lines
