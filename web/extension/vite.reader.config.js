import { singleFile } from "../vite.shared.js";

// A script that is injected into a page cannot be a module.
export default singleFile("extension", "reader", {
  entry: "src/reader/index.ts",
  formats: ["iife"],
  name: "warmchatReader",
});
