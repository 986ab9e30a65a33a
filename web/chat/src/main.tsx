import { render } from "preact";
import "../../ui/base.css";
import "../../ui/conversation.css";
import "../../ui/markdown.css";
import { App } from "./App";
import "./page.css";
import "./images.css";
import "./tokens.css";

render(<App />, document.getElementById("app") as HTMLElement);
