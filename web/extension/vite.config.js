import { app } from "../vite.shared.js";

export default app("extension", {
  input: { panel: "panel.html", options: "options.html", worker: "src/worker.ts" },
  output: { entryFileNames: "[name].js" },
});
