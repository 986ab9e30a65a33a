// A PDF's text. PDF.js runs on the page's own thread, as the content security policy lets the page start no worker.

import "pdfjs-dist/legacy/build/pdf.worker.mjs";
import { getDocument, VerbosityLevel } from "pdfjs-dist/legacy/build/pdf.mjs";

const FOLDER = "../../node_modules/pdfjs-dist/cmaps/";
// With their licence, which is thus shipped too.
const CHARACTER_MAPS = import.meta.glob<string>("../../node_modules/pdfjs-dist/cmaps/*", {
  query: "?url",
  import: "default",
  eager: true,
  exhaustive: true,
});

/** Gives PDF.js the character maps that Chinese, Japanese and Korean files name but do not hold. */
class BinaryDataFactory {
  async fetch({ filename }: { filename: string }): Promise<Uint8Array> {
    const url = CHARACTER_MAPS[FOLDER + filename];
    if (!url) throw new Error(`${filename} is not needed for text`);
    return new Uint8Array(await (await fetch(url)).arrayBuffer());
  }
}

/** It stops once it has more than `longest` characters. */
export async function pdfText(data: ArrayBuffer, longest: number): Promise<string> {
  const loading = getDocument({
    data,
    BinaryDataFactory,
    useWorkerFetch: false,
    isEvalSupported: false,
    disableFontFace: true,
    verbosity: VerbosityLevel.ERRORS,
  });
  try {
    const pdf = await loading.promise;
    let text = "";
    for (let number = 1; number <= pdf.numPages && text.length <= longest; number += 1) {
      const { items } = await (await pdf.getPage(number)).getTextContent();
      text += `${items.map((item) => ("str" in item ? item.str + (item.hasEOL ? "\n" : "") : "")).join("")}\n\n`;
      await new Promise((resolve) => setTimeout(resolve)); // lets the page draw
    }
    return text.trim();
  } finally {
    await loading.destroy();
  }
}
