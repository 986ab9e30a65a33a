/** KaTeX ships each font in three formats, and every browser that we build for reads the first. */
const onlyWoff2 = {
  name: "only-woff2",
  enforce: "pre",
  transform: (code, id) =>
    id.endsWith("katex.css") ? code.replace(/, url\(\S+\.(woff|ttf)\) format\(\S+\)/g, "") : null,
};

/** Both apps are built into the Python package, with nothing inline, as their content security policies forbid it. */
export function app(name, bundling = {}) {
  return {
    base: "./",
    plugins: [onlyWoff2],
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

/** One file with no imports, added to an app that has been built. */
export function singleFile(appName, fileName, lib) {
  const { build } = app(appName, { output: { minify: true } });
  const license = { fileName: `${fileName}-licenses.md` };
  return { build: { ...build, emptyOutDir: false, license, lib: { ...lib, fileName: () => `${fileName}.js` } } };
}
