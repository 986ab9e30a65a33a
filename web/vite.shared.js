/** Both apps are built into the Python package, with nothing inline, as their content security policies forbid it. */
export function app(name, bundling = {}) {
  return {
    base: "./",
    build: {
      outDir: `../../server/warmchat/static/${name}`,
      emptyOutDir: true,
      assetsInlineLimit: 0,
      modulePreload: false,
      target: ["chrome123", "firefox120", "safari17.5"],
      license: { fileName: "licenses.md" },
      rolldownOptions: bundling,
    },
  };
}
