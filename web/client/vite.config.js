import { singleFile } from "../vite.shared.js";

export default singleFile("chat", "client", { entry: "src/bundle.ts", formats: ["es"] });
