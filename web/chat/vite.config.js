import { app } from "../vite.shared.js";

const assetFileNames = ({ names }) => (names[0] === "LICENSE" ? "cmaps-license.txt" : "assets/[name]-[hash][extname]");

export default app("chat", { output: { assetFileNames } });
