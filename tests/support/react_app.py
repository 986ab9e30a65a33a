"""The guide's React components, bundled as printed with React's development build, and run under StrictMode."""

import os
import re
import subprocess

from tests.support.browser import launch_options
from tests.support.servers import REPOSITORY

WEB = REPOSITORY / "web"
PRINTED_ADDRESS = "ws://127.0.0.1:8000"
ENTRY = """import { StrictMode, Suspense } from "react";
import { createRoot } from "react-dom/client";
import Chat from "./Chat.jsx";

window.root = createRoot(document.querySelector("main"));
window.root.render(<StrictMode><Suspense><Chat /></Suspense></StrictMode>);
"""
CONFIG = (
    'export default {build: {minify: false, rolldownOptions: {input: "main.jsx", output: {entryFileNames: "app.js"}}}};'
)


def bundle(folder, module, token=None):
    """The script of the guide's component that imports `warmchat-client/<module>`."""
    launch_options()
    components = re.findall(r"```jsx\n(.*?)```", (REPOSITORY / "docs" / "javascript.md").read_text(), re.DOTALL)
    (component,) = [source for source in components if f'"warmchat-client/{module}"' in source]
    if token:
        component = component.replace('{ session: "demo"', f'{{ token: "{token}", session: "demo"')
        component = component.replace(f'"{PRINTED_ADDRESS}")', f'"{PRINTED_ADDRESS}", {{ token: "{token}" }})')
    for name, text in {"Chat.jsx": component, "main.jsx": ENTRY, "vite.config.mjs": CONFIG}.items():
        (folder / name).write_text(text)
    (folder / "node_modules").symlink_to(WEB / "node_modules")
    command = [WEB / "node_modules" / ".bin" / "vite", "build", "--logLevel", "error", "--configLoader", "native"]
    subprocess.run(command, cwd=folder, env=os.environ | {"NODE_ENV": "development"}, check=True)
    return (folder / "dist" / "app.js").read_text()


class ReactApp:
    def __init__(self, page):
        self.page, self.sockets = page, []
        self.box, self.texts, self.alert = page.get_by_role("textbox"), page.locator("p"), page.get_by_role("alert")
        page.on("websocket", lambda socket: self.sockets.append(socket))

    @classmethod
    async def open(cls, context, site, script, server):
        site.put("app.js", script.replace(PRINTED_ADDRESS, server.url))
        site.put("index.html", '<meta charset="utf-8"><main></main><script type="module" src="app.js"></script>')
        app = cls(await context.new_page())
        await app.page.goto(site.url)
        return app

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    async def send(self, text):
        await self.box.fill(text)
        await self.box.press("Enter")
