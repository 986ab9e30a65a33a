import { render } from "preact";
import "../../ui/base.css";
import "../../ui/conversation.css";
import "../../ui/markdown/markdown.css";
import { App } from "./App";
import "./page.css";
import "./dialog.css";
import "./attachments.css";
import "./tokens.css";

render(<App />, document.getElementById("app") as HTMLElement);
