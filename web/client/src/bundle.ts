// The whole library as one module, which the server serves at /client.js.

export * from "./index.js";
export { msgpack } from "./msgpack.js";
