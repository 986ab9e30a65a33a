import { app } from "../vite.shared.js";

export default app("chat");
