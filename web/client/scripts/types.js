// Turns the server's JSON Schema, on standard input, into TypeScript. `make types` runs it.
import { json } from "node:stream/consumers";
import { compile } from "json-schema-to-typescript";

const bannerComment = "// Generated from the server's schema by `make types`. Do not edit.";
const options = { bannerComment, additionalProperties: false, ignoreMinAndMaxItems: true, style: { printWidth: 120 } };
process.stdout.write(await compile(await json(process.stdin), "Wire", options));
